// The ledger and the heap in the form of PyTorch's statistics and snapshots.
#pragma once

#include "adapters/torch/history.h"

namespace tally::torch {

Stat stat_of(const Gauge& gauge);
native::DeviceStats stats_of(Device device);

/// Adds one device to a snapshot. A `pool` of zeros means all its memory.
void add_to_snapshot(native::SnapshotInfo& snapshot, History& history, Device device, PoolName pool,
                     bool with_entries);

/// PyTorch's settings, which a snapshot repeats whether or not they apply.
native::AllocatorConfigInfo torch_settings();

}  // namespace tally::torch
