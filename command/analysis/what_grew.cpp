#include "command/analysis/what_grew.h"

#include <algorithm>
#include <map>
#include <span>

#include "accounting/growth.h"
#include "base/text.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;
using Levels = std::map<std::uint32_t, Level>;  // by stack

constexpr std::size_t kMostNamed = 3;

struct Course {
  std::vector<TraceGrowth> by_step;
  Levels at_start;
  Levels at_end;
};

Course follow(const Trace& trace, std::size_t played) {
  Course course;
  GrowthWatch<std::uint32_t> watch;
  std::vector<Bytes> sizes(trace.blocks);
  std::uint64_t steps = 0;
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
      for (const auto& [stack, level] : course.at_end) {
        if (level.blocks > 0) watch.add(stack, level.bytes, level.blocks);
      }
    }
  }
  for (const auto& it : watch.findings()) {
    if (it.trend.per_step > 0) course.by_step.push_back({it.key, it.trend.per_step});
  }
  return course;
}

}  // namespace

std::vector<std::string> what_grew(const Trace& trace, std::size_t played) {
  Course course = follow(trace, played);
  const auto name = [&](std::uint32_t stack) {
    return stack != 0 ? trace.stacks.stacks[stack].site : "the memory of no known line";
  };
  const std::span<const TraceGrowth> growth = trace.growth.empty() ? course.by_step : trace.growth;
  std::vector<std::string> sentences;
  for (const TraceGrowth& it : growth.first(std::min(growth.size(), kMostNamed))) {
    const Level& level = course.at_end[it.stack];
    sentences.push_back(concat("Growing at each step: ", name(it.stack), ", by ",
                               format_bytes(it.per_step), ". It has come to ",
                               format_bytes(level.bytes), " in ", count_of(level.blocks, "block"),
                               "."));
  }
  if (!sentences.empty() || trace.start == 0 || trace.start >= played) return sentences;

  std::pair<Bytes, std::uint32_t> most;
  for (const auto& [stack, level] : course.at_end) {
    if (stack != 0)
      most = std::max(most, {excess(level.bytes, course.at_start[stack].bytes), stack});
  }
  if (most.first == 0) return {};
  return {concat("Since the recording began, ", name(most.second), " has grown the most: by ",
                 format_bytes(most.first), ".")};
}

}  // namespace tally
