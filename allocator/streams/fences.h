// Finds out which streams' work has ended, so that freed memory can go to another stream or back to
// the driver.
//
// Epochs
// ------
// Each free is stamped with the current *epoch*, a counter. A *fence* closes the epoch and records
// an event on each fenced stream (see stream_state.h), so one fence covers a batch of frees. A
// stream has *passed* an epoch when its events up to that epoch have completed, and an epoch is
// *safe* when all known streams have passed it. Only then may memory stamped with it be unmapped.
// It may go to another stream as soon as all the others have passed, because that stream's own work
// runs in order anyway. Where there are strangers (see stream_directory.h), only a wait for the
// whole device makes an epoch safe.
//
// Lock: the device lock, which the waits unlock.
#pragma once

#include "allocator/streams/captures.h"

namespace tally {

class Fences {
 public:
  Fences(DeviceDriver& driver, StreamTable& streams, Captures& captures)
      : driver_(driver), streams_(streams), captures_(captures) {}

  /// Set by a thread that must touch no stream, for which fence() and all_idle() then give false.
  static inline thread_local bool is_passive = false;

  /// Makes sure that `epoch` is closed and that events cover it. False if a stream was capturing or
  /// the driver failed. A later call then continues. The bystanders are many, so they are left for
  /// later unless their turn has come, or enough memory is `at_stake`.
  bool fence(Epoch epoch, Bytes at_stake = kUnlimited) TALLY_REQUIRES(device_lock);
  /// Fences the current epoch and polls, unless that was done a moment ago.
  void fence_periodically() TALLY_REQUIRES(device_lock);

  /// Fencing and polling ask the driver about every stream, so with many streams they are rationed.
  /// True if enough time has passed, or enough memory has been wanted, since the last true answer.
  bool take_turn_to_poll() TALLY_REQUIRES(device_lock);
  /// A request has missed, which a poll might have found memory for.
  void note_miss(Bytes size) TALLY_REQUIRES(device_lock);
  /// Notes which events have completed. Throws if the driver fails. False if a capture forbids it.
  bool poll() TALLY_REQUIRES(device_lock);

  /// The last epoch that all streams but `taker` have passed, as of the last poll.
  Epoch safe(const StreamState* taker = nullptr) TALLY_REQUIRES(device_lock);
  /// The same, leaving the strangers out of account.
  Epoch passed_by_known(const StreamState* taker = nullptr) TALLY_REQUIRES(device_lock);
  /// The last epoch that a wait for the whole device has covered.
  Epoch waited_for() const TALLY_REQUIRES(device_lock) { return waited_for_; }
  /// What safe() last gave for all streams. Takes no walk over them.
  Epoch known_safe() const TALLY_REQUIRES(device_lock) { return known_safe_; }
  /// The last epoch that all fenced streams have passed.
  Epoch passed_by_fenced() const TALLY_REQUIRES(device_lock);
  /// Whether no stream is known to have work. `caller`, if any, exists and is asked too.
  bool all_idle(StreamState* caller) TALLY_REQUIRES(device_lock);

  /// Blocks until the events up to `epoch` have completed on all streams but `taker`.
  void wait(Epoch epoch, const StreamState* taker = nullptr) TALLY_DEVICE_LOCK_ONLY;
  /// The same for all streams, but gives up after `timeout`.
  void wait_at_most(Epoch epoch, Nanos timeout) TALLY_DEVICE_LOCK_ONLY;
  /// Fences the current epoch, and waits for it.
  void fence_and_wait(const StreamState* taker = nullptr) TALLY_DEVICE_LOCK_ONLY;

  /// Waits for all the work on the device, on known streams or not. For pinned memory that is each
  /// GPU known to use it. False if there is a capture.
  bool wait_for_device() TALLY_DEVICE_LOCK_ONLY;
  /// Synchronizes the device, and each other one that has a known stream or a bit in `peers`.
  void synchronize(const DevicePass& pass, std::uint64_t peers) TALLY_DEVICE_LOCK_ONLY;
  /// Waits for the devices of the streams that owe an event, and are or may be destroyed.
  void wait_for_destroyed() TALLY_DEVICE_LOCK_ONLY;

  /// While the result lives, if `on`, no epoch is safe that a wait for the device has not covered.
  /// So no other thread unmaps what a release has chosen while that release is still waiting.
  auto insist_on_device_wait(bool on = true) {
    awaiting_device_ += on ? 1 : 0;
    return absl::Cleanup([this, on] { awaiting_device_ -= on ? 1 : 0; });
  }

 private:
  /// Says whether the stream's events now cover every closed epoch.
  bool fence(StreamState& stream) TALLY_REQUIRES(device_lock);
  /// Whether a wait for the device can stand in for the event that it owes.
  bool is_unreachable(const StreamState& stream) const;
  bool bystanders_turn(Bytes at_stake) TALLY_REQUIRES(device_lock);
  bool wait_for(int device) TALLY_DEVICE_LOCK_ONLY;

  DeviceDriver& driver_;
  StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Captures& captures_ TALLY_GUARDED_BY(device_lock);
  Epoch known_safe_ TALLY_GUARDED_BY(device_lock) = 0;
  Nanos last_turn_ TALLY_GUARDED_BY(device_lock){};
  Bytes missed_ TALLY_GUARDED_BY(device_lock) = 0;  // since then
  Nanos bystanders_turn_at_ TALLY_GUARDED_BY(device_lock){};
  Bytes missed_since_bystanders_ TALLY_GUARDED_BY(device_lock) = 0;
  Epoch waited_for_ TALLY_GUARDED_BY(device_lock) = 0;
  int awaiting_device_ = 0;  // under the device lock
  Nanos periodic_fence_at_ TALLY_GUARDED_BY(device_lock){};
};

}  // namespace tally
