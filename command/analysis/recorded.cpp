#include "command/analysis/recorded.h"

namespace tally {

ReplayResult recorded_result(const Trace& trace, const FailedRequest* failure) {
  const Recording& recording = *trace.recording;
  ReplayResult result;
  result.trace = trace.name;
  Holdings held;
  auto change = recording.changes.begin();
  const auto apply_next = [&] {
    change->added ? held.add(change->holding) : held.remove(change->holding);
    ++change;
  };
  // A segment is allocated before the event that needs it, but counted with it, as in a replay.
  std::vector<Bytes> sizes(trace.blocks);
  std::size_t changes_at_peak = 0;
  for (std::size_t next = 0; next <= trace.events.size(); ++next) {
    while (change != recording.changes.end() && change->before <= next) apply_next();
    result.device.peak_held = std::max(result.device.peak_held, held.bytes());
    if (next < trace.events.size()) {
      const TraceEvent& event = trace.events[next];
      if (event.op == TraceEvent::Op::kAlloc) result.final_live += sizes[event.block] = event.size;
      if (event.op == TraceEvent::Op::kFree) result.final_live -= sizes[event.block];
      result.peak_live = std::max(result.peak_live, result.final_live);
      ++result.played;
    }
    const History::Peak before = result.history.peak;
    result.history.note(result.played, result.final_live, held.bytes());
    if (before.live != result.history.peak.live ||
        before.reserved != result.history.peak.reserved) {
      changes_at_peak = static_cast<std::size_t>(change - recording.changes.begin());
    }
  }
  result.device.held = held.bytes();

  held = {};
  change = recording.changes.begin();
  for (std::size_t i = failure ? failure->changes : changes_at_peak; i > 0; --i) apply_next();
  const std::size_t played = failure ? failure->before : result.history.peak.played;
  Holdings live;
  for (const TraceEvent* const it : live_blocks(trace, played)) {
    const Recording::Block& block = recording.blocks[it->block];
    live.add({.address = block.address, .size = block.size, .device = it->device});
  }
  // Entries give the requested size only. PyTorch leaves no free block of 1 MiB or less in a large
  // segment, so such a gap is the end of the block before it.
  const auto place = [&](const TraceEvent& allocation) {
    const Recording::Block& block = recording.blocks[allocation.block];
    const Address end = block.address + block.size;
    const Holding* const segment = held.first_in(allocation.device, block.address);
    Bytes gap = 0;
    if (segment != nullptr && segment->page == 0 && block.size > kMiB && segment->end() > end) {
      const Holding* const next = live.first_in(allocation.device, end, segment->end() - end);
      gap = excess(next != nullptr ? next->address : segment->end(), end);
    }
    return std::pair(block.address, block.size + (gap <= kMiB ? gap : 0));
  };
  result.layout =
      describe_layout({trace, played, held, held.bytes(), place, ReplayAllocator::Sharing::kNever,
                       failure ? &failure->request : nullptr});
  return result;
}

}  // namespace tally
