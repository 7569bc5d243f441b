// Says which allocations and frees go on to run maintenance: every 64th, and more of them while
// memory is waiting to go back to the driver. While a release is owed, a job that makes few calls
// also runs it by the clock. Lock: the device lock.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/backend.h"

namespace tally {

class MaintenanceSchedule {
 public:
  explicit MaintenanceSchedule(Backend& clock) : clock_(clock) {}

  /// Counts a call, and says whether maintenance is due.
  bool count_call() { return --calls_left_ <= 0 && is_due(); }

  void run_at_next_call() { calls_left_ = calls_after_look_ = 0; }
  /// Maintenance begins.
  void restart() {
    calls_left_ = kUsualInterval;
    calls_after_look_ = 0;
  }

  /// Maintenance has ended at `now`, and a release is owed.
  void watch_clock(Nanos now) {
    if (now - last_run_ >= kLongestGap) calls_per_look_ = 1;
    last_run_ = now;
    calls_after_look_ = std::max<std::int64_t>(calls_left_ - calls_per_look_, 0);
    calls_left_ -= calls_after_look_;
  }

  /// Memory has begun to wait for its fence.
  void note_new_leaving() {
    runs_while_leaving_ = 0;
    run_at_next_call();
  }
  /// Maintenance has ended with memory still waiting. It runs at each call at first, and less often
  /// the longer the device stays busy.
  void note_still_leaving() {
    runs_while_leaving_ = std::min(runs_while_leaving_ + 1, kRunsPerStep * kUsualInterval);
    calls_left_ = std::min<std::int64_t>(calls_left_, runs_while_leaving_ / kRunsPerStep);
  }

 private:
  static constexpr int kUsualInterval = 64;
  static constexpr int kRunsPerStep = 16;
  static constexpr std::int64_t kMostCallsPerLook = 16;
  static constexpr Nanos kLongestGap = std::chrono::milliseconds(500);

  // Reading the clock costs half as much as a hit, so a busy job does it only now and then.
  [[gnu::noinline]] bool is_due() {
    if (calls_after_look_ == 0 || clock_.now() - last_run_ >= kLongestGap) return true;
    calls_per_look_ = std::min(2 * calls_per_look_, kMostCallsPerLook);
    calls_left_ = std::min(calls_per_look_, calls_after_look_);
    calls_after_look_ -= calls_left_;
    return false;
  }

  std::int64_t calls_left_ = 1;  // until the next look at the clock, or else until maintenance
  std::int64_t calls_after_look_ = 0;
  std::int64_t calls_per_look_ = kMostCallsPerLook;
  int runs_while_leaving_ = 0;
  Nanos last_run_{};
  Backend& clock_;
};

}  // namespace tally
