// Says which allocations and frees go on to run maintenance: every 64th, and more of them while
// memory is waiting to go back to the driver. Lock: the device lock.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tally {

class MaintenanceSchedule {
 public:
  /// Counts a call, and says whether maintenance is due.
  bool count_call() { return --calls_left_ <= 0; }

  void run_at_next_call() { calls_left_ = 0; }
  /// Maintenance begins.
  void restart() { calls_left_ = kUsualInterval; }

  /// Memory has begun to wait for its fence.
  void note_new_draining() {
    runs_while_draining_ = 0;
    run_at_next_call();
  }
  /// Maintenance has ended with memory still waiting. It runs at each call at first, and less often
  /// the longer the device stays busy.
  void note_still_draining() {
    runs_while_draining_ = std::min(runs_while_draining_ + 1, kRunsPerStep * kUsualInterval);
    calls_left_ = std::min<std::int64_t>(calls_left_, runs_while_draining_ / kRunsPerStep);
  }

 private:
  static constexpr int kUsualInterval = 64;
  static constexpr int kRunsPerStep = 16;

  std::int64_t calls_left_ = 1;
  int runs_while_draining_ = 0;
};

}  // namespace tally
