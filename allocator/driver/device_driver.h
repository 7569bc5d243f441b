// One cache's way to the driver: its back end, its two locks (see base/device_locks.h), and the one
// place where the device lock is let go.
//
// Transactions
// ------------
// A driver call can take milliseconds, so it is never made under the device lock. The caller plans
// under the lock, and claims whatever the call will work on. transact() makes the call without the
// lock, while other threads may change anything else. If the call throws, `undo` runs under the
// lock again. Otherwise the caller commits, in steps that cannot fail.
#pragma once

#include <absl/cleanup/cleanup.h>

#include <optional>

#include "backends/backend.h"

namespace tally {

/// Throws Errc::kNoDevice unless the back end has it.
void require_device(Backend& backend, Device device);

class DeviceDriver {
 public:
  DeviceDriver(Backend& its_backend, Device its_device, Mutex& of_account);

  DeviceMutex mutex;
  Backend& backend;
  const Device device;
  /// The back end's number for the device. Pinned memory has none, as it serves every GPU.
  const std::optional<int> index;
  const DeviceInfo info;
  const Bytes capacity = info.memory;
  const Bytes unit =
      device == kHost ? 64 : 512;  ///< Blocks are multiples of it, and aligned to it.
  MappingMutex mapping{mutex};

  /// For a call that may wait, or run a user's code. `taking` bytes count against the limit
  /// meanwhile. Gives what `call` gives.
  template <typename Call, typename Undo = void (*)()>
  auto transact(Call call, Undo undo = [] {}, Bytes taking = 0) TALLY_DEVICE_LOCK_ONLY {
    return run(call, undo, taking);
  }
  /// The same for a call that works on the page table. The mapping lock stays locked.
  template <typename Call, typename Undo = void (*)()>
  auto transact_pages(Call call, Undo undo = [] {}, Bytes taking = 0) TALLY_BOTH_LOCKS {
    return run(call, undo, taking);
  }
  /// The bytes that transactions are asking the driver for at this moment.
  Bytes in_flight() const { return in_flight_; }

  /// The device that gives meaning to a stream's handle: for pinned memory, the calling thread's.
  int current() const { return index ? *index : backend.current_device(); }
  /// The device whose captures matter, as the gate takes it.
  int place() const { return index.value_or(Gate::kAnyDevice); }
  Gate& gate() const { return *backend.gate(); }

  // Segments of the device's own kind of memory, through the device `via`.
  Address allocate_segment(int via, Bytes size) const TALLY_EXCLUDES(device_lock);
  void free_segment(const WaitPass& pass, int via, Address base) const
      TALLY_EXCLUDES(device_lock, mapping_lock);
  /// On an integrated GPU, what the host can spare.
  Bytes free_memory() const TALLY_EXCLUDES(device_lock);

  /// Whether the driver is the parent process's, and so must not be called.
  bool forked() const { return forked_; }
  void refuse_if_forked() const;
  void after_fork();

 private:
  template <typename Call, typename Undo>
  auto run(Call call, Undo undo, Bytes taking) TALLY_NO_LOCK_ANALYSIS {
    try {
      in_flight_ += taking;
      const absl::Cleanup landed = [this, taking] { in_flight_ -= taking; };
      const DeviceUnlock calling(mutex);
      return call();
    } catch (...) {
      undo();
      throw;
    }
  }

  Bytes in_flight_ = 0;  // under the device lock
  bool forked_ = false;  // set while the process has one thread
};

}  // namespace tally
