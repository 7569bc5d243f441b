// Gives one device's idle memory back to the driver. Releases decides when.
//
// That takes two steps. First the memory is taken out of the free lists and marked as *leaving*,
// and a fence is recorded. Once the fence has completed, in the same call or a later one, the
// memory is *returned*: unmapped or freed. Until then a miss can still take it back. Unless a limit
// is being enforced or all memory was asked for, each call spends only a slice of time on
// returning.
//
// Locks: the device lock, which most functions here unlock for a while, and the mapping lock.
#pragma once

#include <optional>

#include "allocator/memory/leaving.h"
#include "allocator/memory/memory.h"
#include "allocator/reclaim/schedule.h"
#include "allocator/streams/streams.h"

namespace tally {

/// Why memory is going back, which decides what that may take and whether it may wait.
enum class Cause : std::uint8_t {
  /// Nobody has asked. It takes only what can go with no wait for the device, which rules out
  /// segments, and it leaves what a graph may use.
  kUnasked,
  /// A setting of the user's, such as a strict threshold. It may wait for the device once the known
  /// streams are idle. It too leaves what a graph may use.
  kSetting,
  /// The program has asked, or memory is short. It waits for the device, and takes all idle memory.
  kRequest,
};

/// How many reserved bytes may stay. Pages and segments go whole, so that cannot be met exactly.
struct Keep {
  Bytes bytes = 0;
  bool is_limit = false;  ///< Keep less rather than more.
  Cause cause = Cause::kUnasked;
};

/// How long to wait for the streams.
enum class Wait : std::uint8_t { kNever, kBounded, kUntilDone };

/// Who is having the memory returned.
struct Caller {
  /// That of the call in progress, if there is one. It is known to exist, so the driver can be
  /// asked whether it is idle.
  StreamState* stream = nullptr;
  /// The timer leaves the private pools alone, as they may run the program's own code.
  bool is_timer = false;
  /// The program has called to end a capture. A release that it asked for meanwhile may wait now.
  bool ends_capture = false;
};

class Reclaimer {
 public:
  Reclaimer(Memory& memory, Streams& streams)
      : schedule(memory.driver.backend), memory_(memory), streams_(streams) {}

  MaintenanceSchedule schedule TALLY_GUARDED_BY(device_lock);

  /// Starts to return memory until `keep` is met, and says how many bytes. Does not wait.
  Bytes start_return(Keep keep) TALLY_BOTH_LOCKS;
  /// Changes how much a return that is under way will keep.
  void set_keep(Bytes limit) TALLY_REQUIRES(device_lock) {
    if (started_) started_->keep = {limit, true, started_->keep.cause};
  }
  /// The reserved bytes that are not leaving.
  Bytes staying() const TALLY_REQUIRES(device_lock);
  bool any_leaving() const TALLY_REQUIRES(device_lock);
  /// Whether any of that is the timer's to return.
  bool cache_is_leaving() const TALLY_REQUIRES(device_lock);
  /// Whether the last call has left memory that is ready to go, for lack of time.
  bool out_of_time() const TALLY_REQUIRES(device_lock) { return out_of_time_; }

  /// Polls the streams and acts on what has finished: pending blocks become free, and stale and
  /// leaving pages are unmapped. It first fences `epoch`, and whatever else is waiting for one.
  /// See Fences::fence() for `at_stake`.
  void catch_up(Epoch epoch, Bytes at_stake) TALLY_BOTH_LOCKS;
  /// The same, if anything is waiting and no other thread is mapping. Also frees leaving segments
  /// if the device is idle.
  void catch_up_if_needed(Caller caller) TALLY_DEVICE_LOCK_ONLY;

  /// Returns all the idle memory that `cause` may take. What `wait` does not cover follows at later
  /// calls.
  void return_all(Caller caller, Wait wait, Cause cause) TALLY_DEVICE_LOCK_ONLY;
  /// Waits for the device, and until all idle memory is back, also what other threads are freeing.
  void flush(Cause cause = Cause::kRequest) TALLY_DEVICE_LOCK_ONLY;
  /// Waits for the streams, and returns what is stale or leaving already.
  void finish_returns() TALLY_DEVICE_LOCK_ONLY;
  /// For the setting `trim`: returns the wholly idle segments, with a bounded wait.
  void trim(StreamState& caller) TALLY_DEVICE_LOCK_ONLY;

  /// Starts to return the idle memory of a released pool, and destroys the pool if it has none.
  void start_return(Pool& pool) TALLY_DEVICE_LOCK_ONLY;
  /// Waits until the idle memory of released pools with this name is back, unless there is a
  /// capture.
  void return_pools(PoolName name) TALLY_DEVICE_LOCK_ONLY;

 private:
  /// A start_return() whose fence has not been seen to complete.
  struct Started {
    Epoch epoch = 0;
    Keep keep;
    bool again = false;  // there were pending blocks, which can be marked only later
  };

  /// Ends after `length`, unless memory has to go back at once.
  Slice slice(Nanos length) const TALLY_REQUIRES(device_lock);
  void note_end_of(const Slice& slice) TALLY_REQUIRES(device_lock);
  void catch_up(Epoch epoch, Bytes at_stake, Slice& slice) TALLY_BOTH_LOCKS;
  Bytes mark(Keep keep) TALLY_BOTH_LOCKS;
  Bytes mark(Pool& pool, Cause cause) TALLY_BOTH_LOCKS;
  const GraphMemory* spared_by(Cause cause) const TALLY_REQUIRES(device_lock) {
    return cause != Cause::kRequest ? &streams_.graphs : nullptr;
  }
  Clearance clearance(bool pools_too) TALLY_REQUIRES(device_lock) {
    return {streams_.fences.safe(), streams_.fences.waited_for(), pools_too};
  }
  /// Whether it may take memory that can go back only after a wait for the device.
  bool may_wait(Cause cause) const { return cause != Cause::kUnasked || !frees_wait_; }
  void note_marked(Cause cause) TALLY_REQUIRES(device_lock);
  void wait_for_all(Epoch epoch) TALLY_DEVICE_LOCK_ONLY;
  /// Returns what catch_up() cannot: segments, pools' pages, and what needs a wait for the device.
  void return_with_device_wait(Caller caller, bool just_waited,
                               Slice& slice) TALLY_DEVICE_LOCK_ONLY;
  /// Returns all that may go now. The caller has just waited for the streams to pass an epoch.
  void return_finished(Caller caller, Epoch waited_for) TALLY_DEVICE_LOCK_ONLY;
  void unmap_pools(Slice& slice) TALLY_DEVICE_LOCK_ONLY;

  Memory& memory_;
  Streams& streams_;
  const bool frees_wait_ = memory_.driver.backend.type() != DeviceType::kCpu;
  std::optional<Started> started_ TALLY_GUARDED_BY(device_lock);
  std::atomic<int> freeing_threads_ = 0;
  ForkGuard::Entry in_child_{[this] { freeing_threads_ = 0; }};
  bool urgent_ TALLY_GUARDED_BY(device_lock) = false;  // what is leaving is not to go in slices
  // Some of what is leaving has a cause that may wait for the device.
  bool may_wait_ TALLY_GUARDED_BY(device_lock) = false;
  bool out_of_time_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
