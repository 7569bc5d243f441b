// One device's blocks and segments by size band, in the detail that PyTorch's statistics ask for.
// Lock: the owning Account's mutex.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>

#include "accounting/memory_event.h"
#include "accounting/nanos.h"

namespace tally {

/// A level, with its peak and how much has come and gone.
class Gauge {
 public:
  void add(std::uint64_t amount) {
    added_ += amount;
    peak_ = std::max(peak_, current_ += amount);
  }
  void remove(std::uint64_t amount) { current_ -= amount; }

  std::uint64_t current() const { return current_; }
  std::uint64_t peak() const { return peak_; }
  std::uint64_t added() const { return added_ - at_reset_; }
  std::uint64_t removed() const { return added_ - current_; }

  void reset_peak() { peak_ = current_; }
  void reset_totals() { added_ = at_reset_ = current_; }

 private:
  std::uint64_t current_ = 0;
  std::uint64_t peak_ = 0;
  std::uint64_t added_ = 0;  // counts the level at the last reset too
  std::uint64_t at_reset_ = 0;
};

/// A gauge for each band, and one for both, whose peak is not the sum of theirs.
struct Gauges {
  Gauge all;
  std::array<Gauge, 2> bands;

  void add(std::size_t band, std::uint64_t amount) {
    all.add(amount);
    bands[band].add(amount);
  }
  void remove(std::size_t band, std::uint64_t amount) {
    all.remove(amount);
    bands[band].remove(amount);
  }
};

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
  Gauges blocks;  ///< Live.
  Gauges bytes;
  Gauges active_blocks;  ///< Live or pending.
  Gauges active_bytes;
  Gauges active_requested;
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
