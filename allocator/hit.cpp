#include "allocator/hit.h"

#include "allocator/device_cache.h"

namespace tally {

// Nothing here throws, and a scoped lock would cost registers.

template <typename Confirm>
Address Hit::take(DeviceCache& cache, Lanes& lanes, Bytes size, Tag tag, Confirm confirm) {
  Store& store = cache.store_;
  if (cache.upkeep_.due() || !store.heap.has_spare_node()) [[unlikely]] {
    return 0;
  }
  const Bytes rounded = round_up(size, store.unit);
  Lane& lane = lanes[band_of(rounded)];
  Range* const range = lane.index.find(rounded);
  if (range == nullptr || !confirm() || !cache.live_.try_to_make_room()) [[unlikely]] {
    return 0;
  }
  store.heap.take_front(range, rounded);
  return cache.hand_out(range, lane, size, tag);
}

[[gnu::flatten]] Address Hit::try_allocate(DeviceCache& cache, Bytes size, Tag tag) noexcept {
  Address address = 0;
  cache.mutex_.lock();
  if (cache.default_lanes_ != nullptr) [[likely]] {
    address = take(cache, *cache.default_lanes_, size, tag, [] { return true; });
  }
  cache.mutex_.unlock();
  return address;
}

[[gnu::flatten]] Address Hit::try_allocate_on_recent_stream(DeviceCache& cache,
                                                            const Request& request) noexcept {
  const StreamClock& clock = cache.store_.clock;
  Address address = 0;
  cache.mutex_.lock();
  Timeline* const stream = clock.recent(request.stream, request.lifetime);
  if (stream != nullptr && cache.default_lanes_ != nullptr) [[likely]] {
    address = take(cache, stream->lanes, request.size, request.tag,
                   [&] { return clock.unchanged(*stream); });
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
