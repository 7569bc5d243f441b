#include "allocator/hit.h"

#include "allocator/device_cache.h"

namespace tally {

// Nothing here throws, and a scoped lock would cost registers.

[[gnu::flatten]] Address Hit::try_allocate(DeviceCache& cache, Bytes size, Tag tag) noexcept {
  Store& store = cache.store_;
  const Bytes rounded = round_up(size, store.unit);
  Address address = 0;
  cache.mutex_.lock();
  if (cache.default_lanes_ != nullptr && !cache.upkeep_.due() && store.heap.has_spare_node())
      [[likely]] {
    Lane& lane = (*cache.default_lanes_)[band_of(rounded)];
    if (Range* const range = lane.index.find(rounded); range && cache.live_.try_to_make_room())
        [[likely]] {
      store.heap.take_front(range, rounded);
      address = cache.hand_out(range, lane, size, tag);
    }
  }
  cache.mutex_.unlock();
  return address;
}

[[gnu::flatten]] bool Hit::deallocate(DeviceCache& cache, Address address, Stream stream) {
  Store& store = cache.store_;
  cache.mutex_.lock();
  Range*& entry = cache.live_.entry(address);
  Range* const block = entry;
  if (block == nullptr) [[unlikely]] {
    cache.mutex_.unlock();
    return false;
  }
  if (cache.default_lanes_ == nullptr || !cache.is_plain_free(*block, stream)) [[unlikely]] {
    return cache.deallocate_and_unlock(entry, stream);
  }
  Lane& lane = *block->lane;
  Timeline& own = *lane.stream;
  cache.take_back(entry);
  --own.users;
  store.heap.give(block, lane, own.last_free = store.clock.epoch());
  if (cache.upkeep_.due_after_free()) [[unlikely]] {
    return cache.attend_and_unlock(own);
  }
  cache.mutex_.unlock();
  return true;
}

}  // namespace tally
