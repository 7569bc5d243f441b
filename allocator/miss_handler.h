// Serves a request that its lane's index could not, trying the cheapest means first:
//   1. memory that has become usable meanwhile: pending blocks, other streams', draining ranges;
//   2. idle pages moved side by side, and new pages or a new segment;
//   3. the same again, taking from the device no more than the request needs;
//   4. a free block of a pool that lends;
//   5. a wait for the other streams;
//   6. a wait for all streams, and a flush of the cache;
//   7. a segment, if the driver refuses pages alone.
// Lock: the device's, which is let go of around driver calls and waits.
#pragma once

#include "allocator/upkeep.h"

namespace tally {

class MissHandler {
 public:
  MissHandler(Store& store, Pager& pager, Segments& segments, Upkeep& upkeep)
      : store_(store), pager_(pager), segments_(segments), upkeep_(upkeep) {}

  /// Claims a block, or throws OutOfMemory or the driver's error.
  Range* serve(Lock& lock, Miss miss, Bytes requested);

  /// Claims the block at `address`, waiting for the streams if that may set it free.
  Range* serve_at(Lock& lock, Miss miss, Address address, Bytes requested);

  [[noreturn]] void out_of_memory(Lock& lock, Bytes requested, bool capturing,
                                  const std::string& refusal = {});

  /// The pager has been given the device's Paging.
  void use_pages() { pages_ = true; }

 private:
  Range* try_to_serve(Lock& lock, Miss& miss);
  Range* from_cache(Lock& lock, Miss& miss);
  Range* fall_back(Lock& lock, const Miss& miss, Bytes requested, bool capturing);
  Range* borrow(const Miss& miss);
  void adopt_working_set(const Miss& miss);
  Range* from_segment(Lock& lock, const Miss& miss);

  Store& store_;
  Pager& pager_;
  Segments& segments_;
  Upkeep& upkeep_;
  bool pages_ = false;
  bool told_of_fallback_ = false;
};

}  // namespace tally
