// Decides when one device's cache is released, and has the Reclaimer do it: at the threshold, above
// `cache_limit` or `limit`, and on request. The program's calls drive it, and failing those the
// timer. A release that meets a graph capture is *deferred* until the capture has ended.
// Lock: the device lock, which a release unlocks for a while.
#pragma once

#include "allocator/device/tenancy.h"
#include "allocator/reclaim/cache_limit.h"
#include "allocator/reclaim/reclaimer.h"
#include "allocator/reclaim/release.h"

namespace tally {

class Releases {
 public:
  Releases(Memory& memory, Streams& streams, Reclaimer& reclaimer, Tenancy& tenancy,
           const CacheOwner& owner)
      : memory_(memory),
        streams_(streams),
        reclaimer_(reclaimer),
        tenancy_(tenancy),
        owner_(owner) {}

  /// Waits for the device and returns all idle memory. False if a capture defers that.
  bool release() TALLY_EXCLUDES(device_lock, mapping_lock);
  /// For a host that has dropped much of its memory: a strict release, as a gift to others. It is
  /// left out while the job is in debt for taking earlier gifts again.
  void trim() TALLY_EXCLUDES(device_lock, mapping_lock);
  /// A neighbour needs `wanted` bytes to be free. Gives idle pages back, waits up to `patience` for
  /// their work, and says whether any have gone or enough is free.
  bool answer(Bytes wanted, Nanos patience) TALLY_EXCLUDES(device_lock, mapping_lock);
  /// Runs a release that is owed, if the job has made no call since the last step. Says how soon
  /// the next step is wanted, or nothing if that can wait for `wake_timer`.
  std::optional<Nanos> run_timer_step() TALLY_EXCLUDES(device_lock, mapping_lock);

  /// Follows a change of the tuning. Starts to return what is above the limit, and does not wait.
  void follow_tuning() TALLY_DEVICE_LOCK_ONLY;
  void note_allocation(const Tally& tally) TALLY_REQUIRES(device_lock) {
    trigger_.note_allocation(tally);
  }
  void note_growth(Bytes size, Nanos now) TALLY_REQUIRES(device_lock);
  /// Whether a free has made a release due, so that maintenance should run now.
  bool due(const Tally& tally) const TALLY_REQUIRES(device_lock) {
    return trigger_.threshold_reached(tally) || tally.allocated < due_below_;
  }
  /// Runs a release that is due, and returns what earlier ones have marked. It blocks only for a
  /// strict release, and then for a bounded time. If the driver fails, the work is left for later.
  void run_maintenance(StreamState& caller, bool ends_capture = false) TALLY_DEVICE_LOCK_ONLY;
  /// Comes before a miss is served.
  void prepare_for_miss() TALLY_DEVICE_LOCK_ONLY;
  void run_at_next_call() TALLY_REQUIRES(device_lock) { reclaimer_.schedule.run_at_next_call(); }
  /// The program has reserved `size` idle bytes ahead of use. Neither the adaptive policy nor a
  /// release that is under way takes them, unless they are above the limit.
  void keep_reserve(Bytes size) TALLY_REQUIRES(device_lock);
  void after_fork() TALLY_DEVICE_LOCK_ONLY;

 private:
  /// The part of maintenance that needs no stream.
  void step(Caller caller) TALLY_DEVICE_LOCK_ONLY;
  /// The same on a thread of our own. False if a capture or the driver forbids it.
  bool step_unattended() TALLY_DEVICE_LOCK_ONLY;
  /// Whether the job has made a call since `calls` was last given to this.
  bool is_busy(std::uint64_t& calls) const TALLY_REQUIRES(device_lock);
  bool needs_timer() const TALLY_REQUIRES(device_lock);
  void wake_timer() TALLY_DEVICE_LOCK_ONLY;
  void fence_at_low_water(Caller caller) TALLY_REQUIRES(device_lock);
  void set_due_level() TALLY_REQUIRES(device_lock);
  /// Sets `released` as soon as a release counts as run, which it does even if this then throws.
  void release_if_due(Nanos now, Caller caller, bool& released) TALLY_DEVICE_LOCK_ONLY;
  void release_all(Caller caller, Wait wait, Cause cause) TALLY_DEVICE_LOCK_ONLY;
  void keep_to_cache_limit() TALLY_DEVICE_LOCK_ONLY;
  bool defer_for_capture() TALLY_REQUIRES(device_lock);
  bool is_unfinished() const TALLY_REQUIRES(device_lock) {
    return deferred_ || reclaimer_.cache_is_leaving();
  }
  void count_release(Bytes size) TALLY_REQUIRES(device_lock);
  void add_to_report(Bytes returned_before) TALLY_REQUIRES(device_lock);
  void report() TALLY_DEVICE_LOCK_ONLY;

  ReleaseTrigger trigger_ TALLY_GUARDED_BY(device_lock);
  Bytes due_below_ TALLY_GUARDED_BY(device_lock) =
      0;  // a free that leaves less allocated runs maintenance
  CacheLimit cache_limit_ TALLY_GUARDED_BY(device_lock);
  Memory& memory_;
  Streams& streams_;
  Reclaimer& reclaimer_;
  Tenancy& tenancy_;
  const CacheOwner& owner_;

  bool deferred_ TALLY_GUARDED_BY(device_lock) = false;
  bool requested_ TALLY_GUARDED_BY(device_lock) = false;   // the deferred release was asked for
  Bytes idle_at_fence_ TALLY_GUARDED_BY(device_lock) = 0;  // see fence_at_low_water()
  Bytes reserved_ahead_ TALLY_GUARDED_BY(device_lock) = 0;
  // Listeners run only inside the program's own calls, so they hear of the timer's at the next one.
  std::optional<Bytes> unreported_ TALLY_GUARDED_BY(device_lock);
  Bytes reported_up_to_ TALLY_GUARDED_BY(device_lock) = 0;  // of Journal::returned_in_all()
  bool timer_awake_ TALLY_GUARDED_BY(device_lock) = false;  // it will come again by itself
  std::uint64_t calls_at_timer_step_ TALLY_GUARDED_BY(device_lock) = 0;
};

}  // namespace tally
