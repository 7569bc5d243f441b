// One device's blocks and segments by size band, in the detail that PyTorch's statistics ask for.
// Lock: the owning Account's mutex.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "accounting/block_counts.h"
#include "accounting/memory_event.h"
#include "accounting/nanos.h"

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

struct Census {
  BlockCounts blocks;
  Gauges gaps;  ///< Free ranges that share a segment with another range.
  Gauges gap_bytes;
  Gauges segments;
  Gauges reserved;  ///< `all` is the tally's. A band's leaves out memory that is being returned.
  std::map<PoolName, Gauges> reserved_by_pool;  ///< Of the named pools.

  Durations purchases;  ///< Of a segment, or of the new pages for one request.
  Durations returns;
  std::uint64_t retries = 0;  ///< Flushes of the cache for a request that did not fit.
  std::uint64_t waits = 0;    ///< For all the streams.

  void reset_peaks();
  void reset_totals();
};

}  // namespace tally
