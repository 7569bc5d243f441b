// Describes the heap to those outside it. Changes nothing.
// Locks: the device's. layout_of() also needs the mapping mutex, so that no range is in transit.
#pragma once

#include <optional>
#include <vector>

#include "allocator/store.h"
#include "allocator/views.h"

namespace tally {

/// In address order: all the device's segments, or those of one pool.
std::vector<SegmentView> layout_of(Store& store, std::optional<PoolId> pool);

/// The largest first.
std::vector<Holder> holders_of(Store& store);

Placement placement_of(const Store& store, const Range& block);

}  // namespace tally
