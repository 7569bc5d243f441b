// Serves a request that its own free list could not, by a list of attempts: see serve().
// Locks: the device lock, and for each search the mapping lock.
#pragma once

#include <optional>

#include "allocator/device/out_of_memory.h"
#include "allocator/device/tenancy.h"
#include "allocator/memory/host_pages.h"
#include "allocator/memory/idle_regions.h"
#include "allocator/memory/pager.h"
#include "allocator/reclaim/reclaimer.h"

namespace tally {

/// Counts the failure too. `miss` is null for a request that has not got that far.
[[noreturn]] void throw_out_of_memory(Memory& memory, Tenancy& tenancy, Bytes requested,
                                      const Miss* miss = nullptr,
                                      const Obstacles& obstacles = {}) TALLY_DEVICE_LOCK_ONLY;

class MissHandler {
 public:
  MissHandler(Memory& memory, Streams& streams, Reclaimer& reclaimer, HostPages& host_pages,
              Tenancy& tenancy)
      : memory_(memory),
        streams_(streams),
        reclaimer_(reclaimer),
        host_pages_(host_pages),
        tenancy_(tenancy) {}

  /// Claims a block, or throws OutOfMemory or the driver's error.
  Range* serve(Miss miss, Bytes requested) TALLY_DEVICE_LOCK_ONLY;
  /// Claims the block at `address`, waiting for the streams if that may make it free.
  Range* serve_at(const Miss& miss, Address address, Bytes requested) TALLY_DEVICE_LOCK_ONLY;

 private:
  // The attempts. Each gives null if memory is short.
  /// Memory that has become usable meanwhile, then moved and new pages, or a new segment.
  Range* take(const Miss& miss, Effort effort, Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;
  Range* borrow_from_a_pool(const Miss& miss) TALLY_DEVICE_LOCK_ONLY;
  Range* take_after_waiting(const Miss& miss, Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;
  Range* take_after_flushing(const Miss& miss, Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;
  Range* take_segment_if_pages_are_refused(const Miss& miss,
                                           const Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;
  Range* take_from_neighbours(const Miss& miss, Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;
  Range* overflow(const Miss& miss, Obstacles& obstacles) TALLY_DEVICE_LOCK_ONLY;

  Range* from_cache(Search& search) TALLY_BOTH_LOCKS;
  Epoch latest_free_of_use_to(const Miss& miss) TALLY_REQUIRES(device_lock);
  void choose_others(Search& search) TALLY_BOTH_LOCKS;
  void adopt_working_set(const Search& search) TALLY_BOTH_LOCKS;
  std::optional<Window> find_window(const Search& search) TALLY_BOTH_LOCKS;

  Memory& memory_;
  Streams& streams_;
  Reclaimer& reclaimer_;
  HostPages& host_pages_;
  Tenancy& tenancy_;
  Pager pager_{memory_, streams_};
  IdleRegions idle_regions_ TALLY_GUARDED_BY(device_lock);

  std::atomic_flag told_of_segments_;
  bool told_of_overflow_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
