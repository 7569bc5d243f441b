// Describes the heap to those outside it. Changes nothing.
// Locks: the device lock. layout_of() also needs the mapping lock, so that no range is in transit.
#pragma once

#include <optional>
#include <vector>

#include "accounting/tally.h"
#include "allocator/heap/heap.h"
#include "allocator/heap/views.h"

namespace tally {

/// In address order: all the device's segments, or those of one pool.
std::vector<SegmentView> layout_of(const Heap& heap, std::optional<PoolId> pool);

/// The largest first.
std::vector<Holder> holders_of(const Heap& heap);

Placement placement_of(Device device, const Tally& tally, const Range& block);

}  // namespace tally
