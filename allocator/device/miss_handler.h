// Serves a request that its own free list could not. It tries the cheapest means first:
//   1. memory that has become usable meanwhile: pending blocks, other streams', draining ranges;
//   2. idle pages moved side by side, and new pages or a new segment;
//   3. the same again, taking no more from the driver than the request needs;
//   4. a free block of a pool that lends;
//   5. a wait for the other streams;
//   6. a wait for all streams, and a flush of the cache;
//   7. a segment, if the driver refuses only pages;
//   8. pages in host memory, if `overflow` is set.
// Locks: the device lock, which is unlocked around driver calls and waits, and the mapping lock.
#pragma once

#include <optional>
#include <string>

#include "allocator/device/overflow.h"
#include "allocator/memory/accumulation.h"
#include "allocator/memory/idle_regions.h"
#include "allocator/reclaim/reclaimer.h"

namespace tally {

class MissHandler {
 public:
  MissHandler(Backend& backend, Device device, DeviceMutex& mutex, MappingMutex& mapping_mutex,
              Heap& heap, Journal& journal, StreamTable& streams, Captures& captures,
              Fences& fences, Budget& budget, Pools& pools, Pager& pager, Segments& segments,
              Reclaimer& reclaimer, Overflow& overflow);

  /// The `trim` setting: idle segments go back before a new one raises the peak.
  void set_trim(bool on) TALLY_REQUIRES(device_lock) { trim_ = on; }

  /// Claims a block, or throws OutOfMemory or the driver's error.
  Range* serve(Miss miss, Bytes requested) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Claims the block at `address`, waiting for the streams if that may make it free.
  Range* serve_at(Miss miss, Address address, Bytes requested) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// `miss` is null for a request that has not got that far.
  [[noreturn]] void out_of_memory(Bytes requested, const Miss* miss = nullptr,
                                  bool capturing = false, const std::string& on_overflow = {})
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

 private:
  /// Steps 1 and 2. Null if memory is short.
  Range* try_to_serve(Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  Range* from_cache(Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);
  Epoch latest_free_of_use_to(const Miss& miss) TALLY_REQUIRES(device_lock);
  void choose_others(Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);
  void adopt_working_set(const Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);
  std::optional<Window> find_window(const Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);
  Range* from_segment(const Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Steps 7 and 8, or else the error.
  Range* fall_back(const Miss& miss, Bytes requested, bool capturing) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  Backend& backend_;
  const Device device_;
  DeviceMutex& mutex_;
  MappingMutex& mapping_mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Captures& captures_ TALLY_GUARDED_BY(device_lock);
  Fences& fences_;
  Budget& budget_ TALLY_GUARDED_BY(device_lock);
  Pools& pools_ TALLY_GUARDED_BY(device_lock);
  Pager& pager_;
  Segments& segments_;
  Reclaimer& reclaimer_;
  Overflow& overflow_;
  IdleRegions idle_regions_ TALLY_GUARDED_BY(device_lock);
  Accumulation accumulation_ TALLY_GUARDED_BY(device_lock);
  bool trim_ TALLY_GUARDED_BY(device_lock) = false;
  bool told_of_fallback_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
