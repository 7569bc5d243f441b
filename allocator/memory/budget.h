// How much memory one device's cache may take from the driver. The Pager and Segments report here
// what they take and return, and this passes it on to the Journal.
// Lock: the device lock.
#pragma once

#include <algorithm>
#include <functional>

#include "accounting/journal.h"
#include "allocator/heap/range.h"

namespace tally {

class Budget {
 public:
  /// Counts memory against the limit for one scope, while the driver is being asked for it and the
  /// device is unlocked.
  class InFlight {
   public:
    InFlight(Budget& budget, Bytes size) : budget_(budget), size_(size) {
      budget_.in_flight_ += size_;
    }
    InFlight(const InFlight&) = delete;
    InFlight& operator=(const InFlight&) = delete;
    ~InFlight() { budget_.in_flight_ -= size_; }

   private:
    Budget& budget_;
    const Bytes size_;
  };

  using GrowthListener = std::function<void(Bytes size, Nanos now)>;

  /// `capacity` is all the memory that the device has.
  Budget(Backend& backend, Journal& journal, Bytes capacity, GrowthListener on_growth)
      : backend_(backend),
        journal_(journal),
        capacity_(capacity),
        on_growth_(std::move(on_growth)) {}

  Bytes capacity() const { return capacity_; }
  Bytes limit() const { return limit_; }
  void set_limit(Bytes limit) { limit_ = limit; }
  /// The most that may be reserved.
  Bytes ceiling() const { return std::min(limit_, capacity_); }
  /// How much more may be taken from the driver now.
  Bytes room() const { return excess(ceiling(), journal_.tally().reserved + in_flight_); }
  bool any_in_flight() const { return in_flight_ > 0; }
  /// The threads that had calls in flight do not exist in a forked child.
  void after_fork() { in_flight_ = 0; }

  // The driver has given memory, or taken it back, in calls that began at `start`.
  void count_growth(Bytes size, Nanos start);
  void count_return(Bytes size, Nanos start);

  // Addresses of an extent get memory behind them, or lose it. For a segment that is all of them.
  void add_span(const Extent& extent, Address address, Bytes size);
  void remove_span(const Extent& extent, Address address, Bytes size);

 private:
  Backend& backend_;
  Journal& journal_;
  const Bytes capacity_;
  const GrowthListener on_growth_;
  Bytes limit_ = kUnlimited;
  Bytes in_flight_ = 0;
};

}  // namespace tally
