// What the parts of one device's cache have in common. Lock: the device's.
#pragma once

#include <algorithm>
#include <string>

#include "accounting/release_trigger.h"
#include "accounting/tally.h"
#include "allocator/cache_limit.h"
#include "allocator/heap.h"
#include "allocator/journal.h"
#include "allocator/pool.h"
#include "allocator/settings.h"
#include "allocator/stream_clock.h"
#include "backends/backend.h"

namespace tally {

/// A request that the index could not serve.
struct Miss {
  Lane& lane;
  Bytes size = 0;
  Bytes alignment = 0;
  /// The last epoch whose memory the request's stream may take from other streams.
  Epoch shareable = 0;
  /// Memory is short: take no more from the device than the request needs.
  bool frugal = false;
  /// Why the latest try got no pages, if a segment may work all the same. See PagesRefused.
  std::string refusal;

  /// Whether free or draining memory may be handed to this request.
  bool may_take(const Range& range) const {
    if (range.region->pool != lane.pool) return false;
    if (range.lane != nullptr && range.lane->stream == lane.stream) return true;
    return lane.pool == nullptr && range.epoch <= shareable;
  }
};

/// How much of the cache may stay. Pages and segments go whole, so that cannot be met exactly.
struct Keep {
  Bytes bytes = 0;
  bool is_limit = false;  ///< Keep less rather than more.
};

struct Store {
  Backend& backend;
  const Device device;
  Tally& tally;
  Census& census;
  const Bytes unit;      ///< Blocks are multiples of it, and aligned to it.
  const Bytes capacity;  ///< The device's memory.
  StreamClock clock;
  Journal journal;
  Heap heap{census};
  Pools pools;
  ReleaseTrigger trigger;
  CacheLimit cache_limit;
  /// Serializes changes to the page table. Taken before the device's lock; never held across a
  /// wait.
  Mutex mapping_mutex;
  Moves moves = Moves::kOn;
  bool trim = false;
  Bytes limit = kUnlimited;
  Bytes floor = 0;     ///< Reserved ahead: the adaptive policy keeps this much.
  Bytes promised = 0;  ///< Being bought by threads that have let go of the lock.

  Bytes ceiling() const { return std::min(limit, capacity); }
  Bytes room() const { return excess(ceiling(), tally.reserved + promised); }

  /// The back end's number for this device. Pinned memory goes through the caller's GPU.
  int ordinal() const { return device == kPinnedHost ? backend.current_device() : device.index; }

  /// Visits at least the free ranges of `least` bytes or more, outside the pools.
  template <typename Visit>
  void for_each_free(Bytes least, Visit visit) {
    for (const Timeline& stream : clock.timelines()) {
      for (const Lane& lane : stream.lanes) lane.index.for_each(least, visit);
    }
  }

  /// Visits the free ranges that other streams have in the band of `lane`.
  template <typename Visit>
  void for_each_foreign(const Lane& lane, Visit visit) {
    for (const Timeline& stream : clock.timelines()) {
      if (&stream != lane.stream) stream.lanes[lane.band].index.for_each(0, visit);
    }
  }

  /// Takes the mapping mutex in the right order, which may let go of `lock` for a while.
  Lock lock_mapping(Lock& lock) {
    Lock mapping(mapping_mutex, std::try_to_lock);
    if (!mapping) {
      const Unlocked queuing(lock);
      mapping.lock();
    }
    return mapping;
  }

  /// The driver calls that gave `size` bytes began at `start`.
  void count_growth(Bytes size, Nanos start) {
    const Nanos now = backend.now();
    journal.bought(size, now - start);
    trigger.note_growth(size, now);
    cache_limit.rearm();
  }
};

}  // namespace tally
