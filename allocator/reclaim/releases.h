// Decides when one device's cache is released, and has the Reclaimer do it: at the threshold, above
// `cache_limit` or `limit`, and on request. A release that meets a graph capture is *deferred*
// until the capture has ended.
// Lock: the device lock, which a release unlocks for a while.
#pragma once

#include <optional>

#include "accounting/release_trigger.h"
#include "allocator/reclaim/cache_limit.h"
#include "allocator/reclaim/reclaimer.h"
#include "allocator/reclaim/release.h"

namespace tally {

class Releases {
 public:
  Releases(Device device, Backend& backend, MappingMutex& mapping_mutex, Journal& journal,
           Captures& captures, Fences& fences, Reclaimer& reclaimer, MaintenanceSchedule& schedule);

  void configure(Bytes threshold, ReleasePolicy policy, Bytes cache_limit)
      TALLY_REQUIRES(device_lock);

  void note_allocation(const Tally& tally) TALLY_REQUIRES(device_lock) {
    trigger_.note_allocation(tally);
  }
  void note_growth(Bytes size, Nanos now) TALLY_REQUIRES(device_lock);
  /// Whether a free has made a release due, so that step() should run now.
  bool due(const Tally& tally) const TALLY_REQUIRES(device_lock) {
    return trigger_.threshold_reached(tally) || cache_limit_.exceeded(tally);
  }

  /// One round of maintenance: runs a release that is due, and returns the memory that earlier ones
  /// have left draining. Gives the release, if it ran one.
  ///
  /// It needs no stream, so a timer can drive it as well as a call. It
  /// blocks only for a strict release, and then for a bounded time. It does not throw: if the
  /// driver fails, the work is left for the next step.
  std::optional<Release> step(Nanos now, Caller caller = {}) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// Whether a release may come due, or go on, with time alone.
  bool owed() const TALLY_REQUIRES(device_lock) {
    return trigger_.owed() || deferred_ || reclaimer_.draining_cache();
  }
  /// Whether a step would review, run or continue a release at this moment.
  bool has_work(Nanos now) const TALLY_REQUIRES(device_lock) {
    return trigger_.review_due(now) || deferred_ || reclaimer_.draining_cache();
  }
  /// Whether later steps would have anything to do even if no call came until then.
  bool owed_without_calls() const TALLY_REQUIRES(device_lock) {
    return trigger_.may_release_later(journal_.tally()) || deferred_ || reclaimer_.draining_cache();
  }

  /// Waits for the device and returns all idle memory. Gives nothing if a capture defers that.
  std::optional<Release> release_on_request() TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// Starts to return memory until at most `limit` bytes are reserved. Does not wait.
  void shrink_to(Bytes limit, Cause cause) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// The program has reserved `size` idle bytes ahead of use. Neither the adaptive policy nor a
  /// release that is under way takes them, unless they are above `limit`.
  void keep_reserve(Bytes size, Bytes limit) TALLY_REQUIRES(device_lock);

 private:
  /// Sets `released` as soon as a release counts as run, which it does even if this then throws.
  void release_if_due(Nanos now, Caller caller, bool& released) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void release_all(Caller caller, Wait wait, Cause cause) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void keep_to_cache_limit() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  bool defer_for_capture() TALLY_REQUIRES(device_lock);
  void count_release(Bytes size) TALLY_REQUIRES(device_lock);
  Release report(Bytes returned_before) TALLY_REQUIRES(device_lock);

  ReleaseTrigger trigger_ TALLY_GUARDED_BY(device_lock);
  CacheLimit cache_limit_ TALLY_GUARDED_BY(device_lock);
  const Device device_;
  Backend& backend_;
  MappingMutex& mapping_mutex_;
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  Captures& captures_ TALLY_GUARDED_BY(device_lock);
  Fences& fences_;
  Reclaimer& reclaimer_;
  MaintenanceSchedule& schedule_ TALLY_GUARDED_BY(device_lock);
  bool deferred_ TALLY_GUARDED_BY(device_lock) = false;
  bool requested_ TALLY_GUARDED_BY(device_lock) = false;  // the deferred release was asked for
  Bytes reserved_ahead_ TALLY_GUARDED_BY(device_lock) = 0;
  // Journal::returned_in_all() at the latest report.
  Bytes reported_up_to_ TALLY_GUARDED_BY(device_lock) = 0;
};

}  // namespace tally
