#include "command/analysis/what_grew.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <span>

#include "accounting/growth.h"
#include "base/text.h"
#include "command/analysis/notes.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;
using Levels = std::map<std::uint32_t, Level>;  // by stack

constexpr std::size_t kMostNamed = 3;

/// With a smaller part of the live bytes, growth is not what the job suffers from.
constexpr Bytes kLeakIsOnePartIn = 10;

struct Grower {
  std::uint32_t stack = 0;
  Bytes per_step = 0;
  Bytes per_second = 0;
  Bytes gained = 0;
  bool repeats = false;

  // With no line or tag, all the layers of a first pass look like one holder that repeats.
  bool leaks() const { return per_step > 0 || (repeats && stack != 0); }
};

struct Course {
  std::vector<Grower> by_step;
  Levels at_start;
  Levels at_end;
};

Course follow(const Trace& trace, std::size_t played) {
  Course course;
  GrowthWatch<std::uint32_t> watch;
  std::vector<Bytes> sizes(trace.blocks);
  std::uint64_t steps = 0;
  Levels at_first_sample;
  for (std::size_t i = 0; i < played; ++i) {
    const TraceEvent& event = trace.events[i];
    if (i == trace.start) course.at_start = course.at_end;
    if (event.op == Op::kAlloc) {
      Level& level = course.at_end[trace.stack_of(event.block)];
      level.bytes += sizes[event.block] = event.size;
      ++level.blocks;
    } else if (event.op == Op::kFree) {
      Level& level = course.at_end[trace.stack_of(event.block)];
      level.bytes -= sizes[event.block];
      --level.blocks;
    } else if (event.op == Op::kStep && watch.wants(++steps)) {
      watch.begin_sample(steps);
      if (at_first_sample.empty()) at_first_sample = course.at_end;
      for (const auto& [stack, level] : course.at_end) {
        if (level.blocks > 0) watch.add(stack, level.bytes, level.blocks);
      }
    }
  }
  for (const auto& it : watch.findings()) {
    const Bytes now = std::min(it.latest.bytes, course.at_end[it.key].bytes);
    // One that has been emptied since is not blamed.
    if (it.trend.per_step == 0 || now < it.latest.bytes / 2) continue;
    course.by_step.push_back(
        {it.key, it.trend.per_step, 0, excess(now, at_first_sample[it.key].bytes)});
  }
  return course;
}

std::vector<Grower> noted_growers(const Trace& trace) {
  std::map<std::uint32_t, Grower> by_stack;
  for (const TraceNote& it : trace.notes) {
    const auto field = it.op == "growth" ? &Grower::per_step
                       : it.op == "rate" ? &Grower::per_second
                       : it.op == "gain" ? &Grower::gained
                                         : nullptr;
    if (field == nullptr || it.text == "outside") continue;
    Grower& grower = by_stack.try_emplace(it.stack, Grower{it.stack}).first->second;
    grower.*field = *it.size;
    grower.repeats |= it.text == "repeating";
  }
  std::vector<Grower> growers;
  growers.reserve(by_stack.size());
  for (const auto& [stack, it] : by_stack) growers.push_back(it);
  return growers;
}

std::string holder_name(const Trace& trace, std::uint32_t stack) {
  return stack != 0 ? trace.stacks.stacks[stack].site : "the memory of no known line";
}

void find_leak(const Trace& trace, const std::vector<Grower>& growers, const Levels& levels,
               WhatGrew& found) {
  Bytes live = 0;
  for (const auto& [stack, level] : levels) live += level.bytes;
  Grower all;
  std::size_t count = 0;
  for (const Grower& it : growers | std::views::filter(&Grower::leaks)) {
    if (count++ == 0) all.stack = it.stack;
    all = {all.stack, all.per_step + it.per_step, all.per_second + it.per_second,
           std::min(all.gained + it.gained, live)};
    if (found.keeper.empty()) found.keeper = keeper_of(trace, it.stack);
  }
  if (all.gained == 0 || all.gained < live / kLeakIsOnePartIn) return;
  found.leaked = all.gained;
  const bool by_step = std::ranges::find_if(growers, &Grower::leaks)->per_step > 0;
  found.leak = concat(
      holder_name(trace, all.stack),
      count > 1 ? concat(" and ", count_of(count - 1, "other holder"), " have") : " has",
      " gained ", format_bytes(all.gained), " of the ", format_bytes(live), " that is live, at ",
      format_bytes(by_step ? all.per_step : all.per_second), by_step ? " a step." : " a second.");
}

}  // namespace

WhatGrew what_grew(const Trace& trace, std::size_t played) {
  Course course = follow(trace, played);
  std::vector<Grower> growers = noted_growers(trace);
  if (growers.empty()) growers = course.by_step;
  std::ranges::sort(growers, std::greater(), [](const Grower& it) {
    return std::tuple(it.leaks(), it.gained, it.per_step, it.stack);
  });
  WhatGrew found;
  for (const Grower& it : growers | std::views::take(kMostNamed)) {
    const Level& level = course.at_end[it.stack];
    found.sentences.push_back(concat(
        it.per_step > 0 ? "Growing at each step: " : "Growing: ", holder_name(trace, it.stack),
        ", by ",
        it.per_step > 0 ? format_bytes(it.per_step) : format_bytes(it.per_second) + " a second",
        ". It has come to ", format_bytes(level.bytes), " in ", count_of(level.blocks, "block"),
        ".", keeper_sentence(trace, it.stack)));
  }
  find_leak(trace, growers, course.at_end, found);
  if (!growers.empty() || trace.start == 0 || trace.start >= played) return found;

  std::pair<Bytes, std::uint32_t> most;
  for (const auto& [stack, level] : course.at_end) {
    if (stack != 0)
      most = std::max(most, {excess(level.bytes, course.at_start[stack].bytes), stack});
  }
  if (most.first == 0) return {};
  return {{concat("Since the recording began, ", holder_name(trace, most.second),
                  " has grown the most: by ", format_bytes(most.first), ".")}};
}

}  // namespace tally
