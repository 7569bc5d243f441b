// One device's part in a pause or a resume. Each step is taken on all devices before the next, and
// nothing is committed until no step can fail. So a call that throws has changed nothing.
//
// It has the device's turn for as long as it lives. Lock: each step takes the device lock.
#pragma once

#include <optional>

#include "allocator/device/device_cache.h"
#include "allocator/device/pause_outcome.h"

namespace tally {

class PauseTransaction {
 public:
  PauseTransaction(DeviceCache& cache, const PauseTarget& target);
  PauseTransaction(const PauseTransaction&) = delete;
  PauseTransaction& operator=(const PauseTransaction&) = delete;
  ~PauseTransaction();

  /// Takes the memory out of use and host memory for its contents, and notes what it has found.
  void prepare_pause(const Keeping& keeping, PauseOutcome& outcome);
  /// `peers` has a bit for each device that may reach this one's memory.
  void evict(std::uint64_t peers);
  void commit_pause(bool keeps_all) noexcept;

  /// Throws OutOfMemory if it does not fit.
  void restore();
  /// Gives the bytes of the live blocks.
  Bytes commit_resume() noexcept;

  /// False if the driver has failed. The device's next transaction then tries again.
  bool undo() noexcept;

  Device device() const { return cache_.device(); }

 private:
  void stop_captures(std::string_view action) TALLY_REQUIRES(device_lock);
  void refuse_if_shared(const PausePlan& plan) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Tells the blocks that have overflowed whether to stay on the host.
  void hold_on_host(bool held) noexcept TALLY_REQUIRES(device_lock);
  void publish(Journal::Kind kind, Bytes moved) noexcept TALLY_REQUIRES(device_lock);

  DeviceCache& cache_;
  const PauseTarget& target_;
  std::optional<DeviceCache::Turn> turn_;
  std::optional<DevicePass> pass_;
  Bytes moved_ = 0;
  bool takes_any_ = false;
};

}  // namespace tally
