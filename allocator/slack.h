// Trades a little memory for driver time when page moves keep recurring.
//
// While moves have lately taken more than their share of the time, the heap earns an allowance of
// new pages to buy instead of moving old ones. It comes slowly, because memory bought is held for
// good, and stops at an eighth of the heap. A refused move would instead raise the peak by a whole
// request.
//
// Lock: the device's.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "accounting/bytes.h"
#include "accounting/nanos.h"

namespace tally {

class Slack {
 public:
  /// Bytes that the next miss may buy without need.
  Bytes allowance() const { return allowance_; }

  /// A miss has spent `cost` on moves and has bought `bought` bytes, so that `held` are now held.
  void note_miss(Nanos now, Nanos cost, Bytes bought, Bytes held) {
    const Seconds elapsed = now - std::exchange(last_miss_, now);
    share_ = share_ * std::exp(-elapsed / kMemory) + cost / kMemory;
    // The moves on the way to a new peak say nothing about the job's steady state.
    if (bought > allowance_ + held / 100) share_ = 0;
    allowance_ = excess(allowance_, bought);

    const double urgency = std::clamp(share_ / kTargetShare - 1, 0.0, kMostUrgency);
    const double earned = urgency * std::min(elapsed.count(), 1.0) * kHeapPerSecond;
    const Bytes more =
        std::min(static_cast<Bytes>(earned * static_cast<double>(held)), excess(held / 8, earned_));
    allowance_ += more;
    earned_ += more;
  }

 private:
  using Seconds = std::chrono::duration<double>;

  static constexpr Seconds kMemory{4};  // how far back "lately" goes
  static constexpr double kTargetShare = 0.004;
  static constexpr double kHeapPerSecond = 0.001;  // earned while the share is twice the target
  static constexpr double kMostUrgency = 2;

  Nanos last_miss_{};
  double share_ = 0;
  Bytes allowance_ = 0;
  Bytes earned_ = 0;
};

}  // namespace tally
