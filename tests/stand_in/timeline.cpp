#include "tests/stand_in/timeline.h"

#include <algorithm>
#include <string>
#include <utility>

#include "tests/stand_in/gate.h"

namespace stand_in::detail {
namespace {

std::uint64_t last_of(const Clock& clock, std::uint64_t stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

template <class Visit>
void for_each_extent(const std::vector<Step>& steps, const Visit& visit) {
  for (const Step& step : steps) {
    for (const Buffer& buffer : step.buffers) {
      for (const Extent& extent : buffer.extents) visit(extent, buffer.writes);
    }
  }
}

}  // namespace

void Timeline::add(std::uint64_t stream, Clock& clock, std::vector<Step> steps) {
  const std::uint64_t number = fresh_id();
  merge(clock, {});
  Clock after = clock;
  clock[stream] = number;
  bool raced = false;
  for_each_extent(steps, [&](const Extent& extent, bool writes) {
    std::vector<Use>& earlier = uses_[extent.allocation->id];
    for (const Use& use : earlier) {
      const bool overlaps =
          use.offset < extent.offset + extent.size && extent.offset < use.offset + use.size;
      if (!overlaps || !(writes || use.writes) || use.work <= last_of(clock, use.stream)) continue;
      if (std::exchange(raced, true)) break;
      violation("race", describe(extent.address, extent.size) + " on stream " +
                            std::to_string(stream) + " are not ordered after " +
                            describe(use.address, use.size) + " on stream " +
                            std::to_string(use.stream));
    }
    earlier.push_back({number, stream, extent.offset, extent.size, extent.address, writes});
  });
  pending_.emplace(number, Work{stream, std::move(after), std::move(steps)});
}

void Timeline::merge(Clock& into, const Clock& from) const {
  for (const auto& [stream, number] : from) into[stream] = std::max(into[stream], number);
  std::erase_if(into, [this](const auto& entry) { return !pending_.contains(entry.second); });
}

bool Timeline::reached(const Clock& clock) const {
  return std::none_of(clock.begin(), clock.end(),
                      [this](const auto& entry) { return pending_.contains(entry.second); });
}

void Timeline::finish(const Clock& clock) {
  std::vector<std::uint64_t> due;
  for (const auto& [stream, last] : clock) {
    for (auto work = pending_.find(last); work != pending_.end();
         work = pending_.find(last_of(work->second.after, stream))) {
      due.push_back(work->first);
    }
  }
  std::sort(due.begin(), due.end());
  for (const std::uint64_t number : due) run(number);
}

void Timeline::finish_oldest(std::uint64_t stream) {
  const auto oldest = std::find_if(pending_.begin(), pending_.end(), [stream](const auto& entry) {
    return entry.second.stream == stream;
  });
  if (oldest == pending_.end()) return;
  finish(oldest->second.after);
  run(oldest->first);
}

void Timeline::finish_all() {
  while (!pending_.empty()) run(pending_.begin()->first);
}

void Timeline::run(std::uint64_t number) {
  const auto node = pending_.extract(number);
  if (node.empty()) return;  // a host function has called finish()
  for (const Step& step : node.mapped().steps) {
    if (step.effect) step.effect(step.buffers);
  }
  for_each_extent(node.mapped().steps, [&](const Extent& extent, bool) {
    std::vector<Use>& remaining = uses_[extent.allocation->id];
    std::erase_if(remaining, [number](const Use& use) { return use.work == number; });
    if (remaining.empty()) uses_.erase(extent.allocation->id);
  });
  wake_blocked();
}

bool Timeline::uses(const Mapping& mapping) const {
  const auto found = uses_.find(mapping.allocation->id);
  return found != uses_.end() &&
         std::any_of(found->second.begin(), found->second.end(),
                     [&](const Use& use) { return use.address - use.offset == mapping.address; });
}

bool Timeline::uses_alias_of(const Buffer& buffer) const {
  return std::ranges::any_of(buffer.extents, [&](const Extent& extent) {
    const auto found = uses_.find(extent.allocation->id);
    return found != uses_.end() && std::ranges::any_of(found->second, [&](const Use& use) {
             return use.address - use.offset != extent.address - extent.offset;
           });
  });
}

bool Timeline::conflicts_through_alias(const Buffer& buffer, std::uint64_t stream,
                                       std::uint64_t from) const {
  return std::ranges::any_of(buffer.extents, [&](const Extent& extent) {
    const auto found = uses_.find(extent.allocation->id);
    return found != uses_.end() && std::ranges::any_of(found->second, [&](const Use& use) {
             return use.stream == stream && use.work >= from && (use.writes || buffer.writes) &&
                    use.address - use.offset != extent.address - extent.offset &&
                    use.offset < extent.offset + extent.size &&
                    extent.offset < use.offset + use.size;
           });
  });
}

bool Timeline::all_before(const Clock& clock) const {
  return std::all_of(pending_.begin(), pending_.end(), [&](const auto& entry) {
    return entry.first <= last_of(clock, entry.second.stream);
  });
}

std::vector<Step> Timeline::steps() const {
  std::vector<Step> all;
  for (const auto& [number, work] : pending_) {
    all.insert(all.end(), work.steps.begin(), work.steps.end());
  }
  return all;
}

}  // namespace stand_in::detail
