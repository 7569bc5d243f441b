// Allocates and frees plain segments (cudaMalloc and its kin): for mode=segments, a user's
// allocator and pinned memory, and for any request that the driver has no address range for.
//
// Lock: the device lock, which is unlocked around each of those calls. The mapping lock is never
// held then, as freeing may wait for the device, and a pool's source is a user's callback.
#pragma once

#include "allocator/heap/graph_memory.h"
#include "allocator/heap/heap.h"
#include "allocator/heap/miss.h"
#include "allocator/memory/budget.h"
#include "allocator/memory/pools.h"
#include "allocator/memory/slice.h"
#include "allocator/streams/fences.h"

namespace tally {

/// A driver rounds the size of a segment up to this anyway.
inline constexpr Bytes kSegmentUnit = 2 * kMiB;

/// Blocks are multiples of this, and aligned to it.
constexpr Bytes block_unit_of(Device device) {
  return device == kHost ? 64 : 512;
}

/// The back end's number for a device. Pinned memory goes through the calling thread's GPU.
inline int ordinal_of(Backend& backend, Device device) {
  return device == kPinnedHost ? backend.current_device() : device.index;
}

class Segments {
 public:
  Segments(Backend& backend, Device device, DeviceMutex& mutex, Heap& heap, const Tally& tally,
           Budget& budget, Pools& pools, Fences& fences);

  /// How much allocate() would ask the driver for.
  Bytes size_for(const Miss& miss) const TALLY_REQUIRES(device_lock);

  /// Claims a block in a new segment. Throws if the driver fails; null if the limit leaves no room.
  Range* allocate(const Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Marks about `wanted` bytes of wholly idle segments as draining, and says how many. A segment
  /// goes if at least half of it is wanted, or with `at_least` if `wanted` cannot be met without
  /// it. Leaves the private pools alone, and what `spared` keeps.
  Bytes drain(Bytes wanted, bool at_least, const GraphMemory* spared) TALLY_REQUIRES(device_lock);
  /// The same for all the idle segments of one pool.
  Bytes drain(Pool& pool, const GraphMemory* spared) TALLY_REQUIRES(device_lock);

  /// Makes the smallest draining segment that `miss` fits in free again, if there is one.
  void take_back(const Miss& miss) TALLY_REQUIRES(device_lock);

  /// Frees the draining segments that can_go(). May wait for the whole device.
  void free_drained(const WaitPass& pass, Epoch safe, bool pools_too, Slice& slice)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Whether other threads are in free_drained() at this moment.
  bool being_freed() const TALLY_REQUIRES(device_lock) { return freeing_threads_ > 0; }
  void after_fork() TALLY_REQUIRES(device_lock) { freeing_threads_ = 0; }

 private:
  Address allocate_memory(const Extent& extent) TALLY_EXCLUDES(device_lock, mapping_lock);
  void free_memory(const WaitPass& pass, const Extent& extent)
      TALLY_EXCLUDES(device_lock, mapping_lock);
  /// In whole segments, which a flush would return.
  Bytes idle_bytes() const TALLY_REQUIRES(device_lock);
  Bytes pinned_size_for(Bytes least) const TALLY_REQUIRES(device_lock);

  Backend& backend_;
  const Device device_;
  const Bytes unit_ = block_unit_of(device_);
  DeviceMutex& mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  const Tally& tally_ TALLY_GUARDED_BY(device_lock);
  Budget& budget_ TALLY_GUARDED_BY(device_lock);
  Pools& pools_ TALLY_GUARDED_BY(device_lock);
  Fences& fences_;
  int freeing_threads_ TALLY_GUARDED_BY(device_lock) = 0;
  // A source has given a base that is no multiple of the unit.
  bool loosely_aligned_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
