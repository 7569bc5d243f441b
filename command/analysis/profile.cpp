#include "command/analysis/profile.h"

#include <algorithm>
#include <bit>
#include <map>

#include "command/replay/layout.h"

namespace tally {

using Op = TraceEvent::Op;

std::vector<Holder> find_holders(const Trace& trace, std::size_t played) {
  std::map<std::pair<std::uint32_t, Bytes>, Holder> groups;
  for (const TraceEvent* const block : live_blocks(trace, played)) {
    const std::uint32_t stack = trace.stack_of(block->block);
    Holder& holder = groups[{stack, stack == 0 ? block->size : 0}];
    holder = {stack, holder.bytes + block->size, holder.blocks + 1,
              std::max(holder.largest, block->size)};
  }
  std::vector<Holder> holders;
  holders.reserve(groups.size());
  for (const auto& [key, holder] : groups) holders.push_back(holder);
  std::sort(holders.begin(), holders.end(),
            [](const Holder& a, const Holder& b) { return a.bytes > b.bytes; });
  return holders;
}

Profile::Profile(const Trace& trace) {
  const auto bin = [this](Bytes size) -> Bin& {
    const std::size_t index = std::bit_width(excess(size, 1));
    sizes.resize(std::max(sizes.size(), index + 1));
    return sizes[index];
  };
  for_each_moment(trace, [&](std::size_t played, const TraceEvent& event, Bytes live) {
    if (event.op == Op::kAlloc) ++bin(event.size).allocations;
    if (live > peak_live) std::tie(peak_live, peak_played) = std::pair(live, played);
  });
  for (const TraceEvent* const block : live_blocks(trace, peak_played))
    bin(block->size).at_peak += block->size;
}

Trace only_device(const Trace& trace, std::uint8_t device) {
  Trace part{.name = trace.name,
             .devices = {trace.devices[device]},
             .timed = trace.timed,
             .stacks = trace.stacks,
             .ran_under = trace.ran_under};
  if (trace.recording) part.recording.emplace();
  std::vector<std::uint32_t> blocks(trace.blocks);
  std::vector<std::size_t> events_before{0};
  for (TraceEvent event : trace.events) {
    if (event.op == Op::kStep || event.device == device) {
      if (event.op == Op::kAlloc) {
        if (trace.recording) part.recording->blocks.push_back(trace.recording->blocks[event.block]);
        part.set_stack(part.blocks, trace.stack_of(event.block));
        blocks[event.block] = part.blocks++;
      }
      if (event.op == Op::kAlloc || event.op == Op::kFree || event.op == Op::kRecordStream) {
        event.block = blocks[event.block];
      }
      event.device = 0;
      part.events.push_back(event);
    }
    events_before.push_back(part.events.size());
  }
  if (trace.peak_reserved.contains(device)) part.peak_reserved[0] = trace.peak_reserved.at(device);
  part.start = events_before[trace.start];
  for (TraceNote note : trace.notes) {
    if (std::exchange(note.device, 0) == device) part.notes.push_back(note);
  }
  std::vector<std::size_t> changes_before{0};
  if (trace.recording) {
    for (Recording::Change change : trace.recording->changes) {
      change.before = events_before[change.before];
      if (std::exchange(change.holding.device, 0) == device)
        part.recording->changes.push_back(change);
      changes_before.push_back(part.recording->changes.size());
    }
  }
  for (FailedRequest failure : trace.failures) {
    failure.before = events_before[failure.before];
    failure.changes = changes_before[failure.changes];
    if (std::exchange(failure.request.device, 0) == device) part.failures.push_back(failure);
  }
  part.device_peak = Profile(part).peak_live;
  return part;
}

}  // namespace tally
