// Allocates and frees plain segments (cudaMalloc and its kin): for mode=segments, a user's
// allocator and pinned memory, and for any request that the driver has no address range for.
//
// Lock: the device lock. The mapping lock is never held around one of those calls, as freeing may
// wait for the device, and a pool's source is a user's callback.
#pragma once

#include "allocator/memory/leaving.h"
#include "allocator/memory/memory.h"

namespace tally {

/// A driver rounds the size of a segment up to this anyway.
inline constexpr Bytes kSegmentUnit = 2 * kMiB;

/// A small block that stays would pin a huge idle segment. So one is cut up only for a request of
/// at least this share of it, or once a quarter of that share of all memory has been bought
/// instead.
inline constexpr Bytes kLeastShareToCut = 32;
/// For Miss::uncut.
Bytes least_uncut(const Memory& memory, const FreeList& free_list, Bytes size)
    TALLY_REQUIRES(device_lock);

/// False if least_uncut() would let any request cut up this free range.
inline bool may_be_left_uncut(const Memory& memory, const Range& range)
    TALLY_REQUIRES(device_lock) {
  return range.is_whole_extent() &&
         range.size >= std::min(memory.tuning.max_split_size, kLeastShareToCut * kLeastLarge);
}

/// How much allocate_in_segment() would ask the driver for.
Bytes segment_size_for(const Memory& memory, const Search& search) TALLY_REQUIRES(device_lock);
/// Claims a block in a new segment. Throws if the driver fails; null if the limit leaves no room.
Range* allocate_in_segment(Memory& memory, const Search& search) TALLY_DEVICE_LOCK_ONLY;

/// Marks wholly idle segments outside the pools as leaving, and says how many bytes. A segment goes
/// if at least half of it is wanted, or if a quota of `at_least` cannot be met without it.
Bytes mark_idle_segments(Heap& heap, Quota quota);
/// Makes the smallest leaving segment that the request fits in free again, if there is one.
void take_back_segment(Heap& heap, const Search& search);
/// Frees the leaving segments that may go. May wait for the whole device.
void return_segments(Memory& memory, const WaitPass& pass, Clearance clearance,
                     Slice& slice) TALLY_DEVICE_LOCK_ONLY;

}  // namespace tally
