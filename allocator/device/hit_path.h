// The part of DeviceCache that nearly all calls take: one lock, one look in a free list, and one
// in the table of live blocks. It is inline, so that the Allocator reaches it with no further call.
#pragma once

#include "allocator/device/device_cache.h"
#include "allocator/memory/segments.h"

namespace tally {

inline Address DeviceCache::allocate_plain(const Request& request) {
  const DeviceLock lock(memory_.driver.mutex);
  FreeLists* lists = hit_lists_;
  StreamState* created = nullptr;
  if (request.stream != Stream::kDefault && lists != nullptr) {
    created = streams_.table.recent(request.stream, request.lifetime);
    lists = created != nullptr ? &created->free_lists() : nullptr;
  }
  if (lists == nullptr || reclaimer_.schedule.count_call() || !memory_.heap.has_spare_node())
      [[unlikely]] {
    return allocate_slowly(request, nullptr);
  }
  const Bytes size = round_up(request.size, memory_.driver.unit);
  FreeList& free_list = (*lists)[band_of(size)];
  Range* const range = free_list.index.find(size);
  if (range == nullptr) [[unlikely]] {
    return allocate_slowly(request, &free_list);
  }
  if (may_be_left_uncut(memory_, *range) ||
      (created != nullptr && !streams_.table.unchanged(*created)) || !live_.try_to_make_room())
      [[unlikely]] {
    return allocate_slowly(request, nullptr);
  }
  memory_.heap.take_front(range, size);
  return hand_out(range, free_list, request, true);
}

inline Address DeviceCache::hand_out(Range* block, FreeList& free_list, const Request& request,
                                     bool on_device) {
  block->state = RangeState::kLive;
  block->requested = request.size;
  block->tag = request.tag;
  block->site = request.site;
  free_list.stream->retain();
  raise_to(free_list.peak_live, free_list.live += block->size);
  live_.insert(block);
  memory_.journal.count_allocation({free_list.band, block->size, block->requested, on_device});
  releases.note_allocation(memory_.tally());
  if (leaks_.is_on()) [[unlikely]] {
    leaks_.add(*block);
  }
  if (memory_.journal.wants_events(block->size)) [[unlikely]] {
    publish_allocation(*block, request);
  }
  return block->address;
}

inline bool DeviceCache::deallocate(Address address, Stream stream, bool own_may_be_gone) {
  const DeviceLock lock(memory_.driver.mutex);
  Range*& entry = live_.entry(address);
  Range* const block = entry;
  if (block == nullptr) [[unlikely]] {
    return false;
  }
  FreeList& free_list = *block->free_list;
  StreamState& own = *free_list.stream;
  if (own_may_be_gone && stream == own.handle()) stream = kNoStream;
  if (hit_lists_ == nullptr || !is_plain_free(*block, stream) ||
      !(own.fenced() || streams_.table.cover_free(own, stream))) [[unlikely]] {
    deallocate_slowly(entry, stream);
    return true;
  }
  end_life(entry, true);
  if (memory_.journal.wants_events(block->size)) [[unlikely]] {
    publish_plain_free(*block);
  }
  own.release();
  memory_.heap.give(block, free_list, streams_.table.stamp_free(own));
  if (maintenance_due_after_free()) [[unlikely]] {
    releases.run_maintenance(own.fenced() || stream != kNoStream ? own
                                                                 : streams_.table.default_stream());
  }
  return true;
}

inline bool DeviceCache::is_plain_free(const Range& block, Stream stream) const {
  const StreamState& own = *block.free_list->stream;
  return (stream >= kNoStream || stream == own.handle()) && block.uses == nullptr &&
         block.free_list->pool == nullptr && block.place == Place::kDevice &&
         !streams_.table.may_be_capturing();
}

inline void DeviceCache::end_life(Range*& entry, bool on_device) {
  const Range& block = *entry;
  live_.erase(entry);
  block.free_list->live -= block.size;
  if (leaks_.is_on()) [[unlikely]] {
    leaks_.remove(block);
  }
  memory_.journal.count_free({block.free_list->band, block.size, block.requested, on_device});
}

inline bool DeviceCache::maintenance_due_after_free() {
  return releases.due(memory_.tally()) || reclaimer_.schedule.count_call();
}

}  // namespace tally
