// Trades a little memory for driver time when page moves keep recurring.
//
// While moves have lately taken more than 0.4% of the time, the heap earns an *allowance*: bytes of
// new pages that a miss may create instead of moving old ones. The allowance grows slowly, because
// new pages are kept for good, and stops at an eighth of the heap. Simply refusing a move would
// raise the peak by a whole request.
//
// Lock: the device lock.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/bytes.h"
#include "base/nanos.h"

namespace tally {

class Slack {
 public:
  /// Bytes that the next miss may take from the driver although it could move pages.
  Bytes allowance() const { return allowance_; }

  /// A miss has spent `cost` on moves and has created `created` bytes of pages, so that `held` are
  /// now held.
  void note_miss(Nanos now, Nanos cost, Bytes created, Bytes held) {
    const Seconds elapsed = now - std::exchange(last_miss_, now);
    share_ = share_ * std::exp(-elapsed / kMemory) + cost / kMemory;
    // The moves on the way to a new peak say nothing about the job's steady state.
    if (created > allowance_ + held / 100) share_ = 0;
    allowance_ = excess(allowance_, created);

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
