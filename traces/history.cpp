#include "traces/history.h"

#include <ranges>

namespace tally {

void HistoryWriter::add_history(std::span<const EventReader::Entry> events, const Layouts& at_end,
                                Bytes least_block, bool is_partial) {
  using Kind = MemoryEvent::Kind;
  std::map<std::pair<Device, Address>, MemoryEvent> live;
  for (const auto& [device, segments] : at_end) {
    for (const SegmentView& segment : segments) {
      for (const BlockView& it : segment.blocks) {
        if (it.state != BlockView::State::kLive) continue;
        // A small block's address may have been a large one's. No block has an odd one.
        const Address address = it.address + (it.size < least_block ? 1 : 0);
        live[{device, address}] = {.device = device,
                                   .address = address,
                                   .requested = it.requested,
                                   .stream = static_cast<std::uintptr_t>(it.stream),
                                   .pool = segment.pool_name,
                                   .tag = it.tag,
                                   .site = it.site};
      }
    }
  }
  for (const EventReader::Entry& it : events | std::views::reverse) {
    const std::pair key(it.event.device, it.event.address);
    if (it.event.kind == Kind::kAllocate) live.erase(key);
    if (it.event.kind == Kind::kFree) (live[key] = it.event).kind = Kind::kAllocate;
  }

  for (const auto& [key, block] : live) add(block, {}, 0);
  if (is_partial && !at_end.empty()) add_note({"begin"}, {.device = at_end.begin()->first});
  for (const auto& [event, time, thread, note] : events) {
    if (event.kind != Kind::kOutOfMemory) add(event, time - events.front().time, thread);
  }
}

void HistoryWriter::add(MemoryEvent event, Nanos time, std::int32_t thread) {
  time_ = time;
  event.named = {.stream = event.stream};
  if (event.kind == MemoryEvent::Kind::kAllocate && event.pool != PoolName{}) {
    const auto [pool, is_new] =
        pools_.try_emplace({event.device, event.pool}, PoolId{pools_.size() + 1});
    event.named.pool = pool->second;
    const MemoryEvent creation{
        .kind = MemoryEvent::Kind::kPoolCreate, .device = event.device, .named = event.named};
    if (is_new) lines_.add(creation, time, 0, text_);
  }
  lines_.add(event, time, static_cast<std::uint64_t>(thread), text_);
}

}  // namespace tally
