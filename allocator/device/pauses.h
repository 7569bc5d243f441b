// Takes one device's live blocks off it, and brings them back: pauses, resumes, and the end of an
// overflow. One thread at a time does any of this, and never while a graph is being captured.
// Thread-safe. Locks: `turn_`, and then the device lock for each step.
#pragma once

#include <mutex>

#include "allocator/device/pause_outcome.h"
#include "allocator/device/tenancy.h"
#include "allocator/memory/host_pages.h"
#include "allocator/memory/paused_pages.h"
#include "allocator/reclaim/reclaimer.h"
#include "allocator/sharing/exports.h"

namespace tally {

class Pauses {
 public:
  /// What one pause or resume has on a device. Each step below is taken on all devices before the
  /// next, and nothing is committed until no step can fail. So a call that throws has changed
  /// nothing.
  struct Turn {
    std::unique_lock<LongMutex> lock;
    std::optional<DevicePass> pass;  ///< Absent if there has been nothing to do.
    Bytes moved = 0;
  };

  Pauses(Memory& memory, Streams& streams, Reclaimer& reclaimer, const Exports& exports,
         Tenancy& tenancy)
      : host_pages(memory, streams),
        memory_(memory),
        streams_(streams),
        reclaimer_(reclaimer),
        exports_(exports),
        tenancy_(tenancy) {}

  HostPages host_pages;

  Turn take_turn();
  /// Takes the memory out of use and host memory for its contents, and notes what it has found.
  void prepare_pause(Turn& turn, const PauseTarget& target, const Keeping& keeping,
                     PauseOutcome& outcome);
  /// `peers` has a bit for each device that may reach this one's memory.
  void evict(const Turn& turn, std::uint64_t peers);
  void commit_pause(const Turn& turn, const PauseTarget& target) noexcept;
  /// Throws OutOfMemory if it does not fit.
  void restore(Turn& turn, const PauseTarget& target);
  /// Gives the bytes of the live blocks.
  Bytes commit_resume(const Turn& turn, const PauseTarget& target) noexcept;
  /// False if the driver has failed. The device's next pause or resume then tries again.
  bool undo(const Turn& turn) noexcept;

  /// Moves blocks from host pages to the device, as far as there is room. Gives their bytes.
  Bytes bring_back(std::uint64_t peers);
  /// PausedPages::forget_freed() on request, unless that would wait for a capture or another
  /// thread.
  void forget_freed();

 private:
  /// For all GPUs, as pinned memory is freed and peers are waited for. `action` is a verb.
  DevicePass demand_pass(std::string_view action) TALLY_REQUIRES(device_lock);
  /// False if `step` lacks device memory even after a flush, which is tried unless `flushed`.
  bool with_room(absl::FunctionRef<void()> step, bool& flushed) TALLY_DEVICE_LOCK_ONLY;
  bool try_to_undo(const DevicePass& pass) noexcept TALLY_DEVICE_LOCK_ONLY;
  void refuse_if_shared(const PausePlan& plan) TALLY_BOTH_LOCKS;
  /// Tells the blocks that have overflowed whether to stay on the host.
  void hold_on_host(const PauseTarget& target, bool held) noexcept TALLY_REQUIRES(device_lock);
  void publish(Journal::Kind kind, Bytes moved) noexcept TALLY_REQUIRES(device_lock);

  Memory& memory_;
  Streams& streams_;
  Reclaimer& reclaimer_;
  const Exports& exports_;
  Tenancy& tenancy_;
  LongMutex turn_;
  PausedPages paused_{memory_, streams_};
};

}  // namespace tally
