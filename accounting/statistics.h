// One device's blocks and segments by size band, in the detail that PyTorch's statistics ask for.
// Lock: the owning Account's mutex.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "accounting/block_counts.h"
#include "accounting/memory_event.h"
#include "base/nanos.h"

namespace tally {

struct Durations {
  std::uint64_t count = 0;
  Nanos total{};
  Nanos least{};
  Nanos most{};

  void add(Nanos taken) {
    ++count;
    total += taken;
    least = most == Nanos{} ? taken : std::min(least, taken);
    most = std::max(most, taken);
  }
};

struct Statistics {
  BlockCounts blocks;
  Gauges gaps;  ///< Free ranges that share a segment with another range.
  Gauges gap_bytes;
  Gauges segments;
  Gauges reserved;  ///< Memory that is being returned counts in `all`, but in no band.
  std::map<PoolName, Gauges> reserved_by_pool;  ///< Of the named pools.

  Durations driver_allocations;  ///< Of a segment, or of the new pages for one request.
  Durations driver_frees;
  std::uint64_t retries = 0;  ///< Flushes of the cache for a request that did not fit.
  std::uint64_t waits = 0;    ///< Times that the host has waited for all the streams.

  void reset_peaks();
  void reset_totals();
};

}  // namespace tally
