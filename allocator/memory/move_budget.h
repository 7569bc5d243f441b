// Keeps page moves to a small share of a job's time, by trading memory for them.
//
// Moves are paid for, at the time that they really took, from a *credit*. It grows with elapsed
// time and with the job's peak of live bytes, since a job must move some pages to settle into a new
// peak. A move that overdraws the credit still happens, as refusing it would raise the peak by a
// whole request. But it widens a *margin* over the peak. A miss that fits in the margin moves
// nothing, so freed neighbours get the chance to merge, and the moves die out.
//
// Lock: the device lock.
#pragma once

#include <chrono>

#include "base/bytes.h"
#include "base/nanos.h"

namespace tally {

class MoveBudget {
 public:
  /// A request has missed. With it, `live` bytes are allocated.
  void note_miss(Nanos now, Bytes live);

  /// Whether a miss should create `size` bytes of pages although it could move idle ones.
  bool spares_moves(Bytes size, Bytes held) const;
  /// Whether `held` is so little above the peak that a few more blocks of `size` do no harm.
  bool has_room_for_spares(Bytes size, Bytes held) const;

  /// Moving `moved` bytes has taken `cost`, and `held` bytes of pages are now held.
  void note_moves(Nanos cost, Bytes moved, Bytes held);
  /// The same where memory was short, so that there is no room for a margin. True once such moves
  /// have been over the budget for long enough to slow the job down.
  bool note_forced_moves(Nanos cost, Bytes held);

  /// Idle pages are going back to the driver, so the peak and the margin start anew.
  void note_release() { peak_live_ = settled_peak_ = margin_ = 0; }

 private:
  using Seconds = std::chrono::duration<double>;

  static Seconds credit_for(Bytes size);
  Bytes share_of_peak(double share) const;
  Bytes least_margin() const;
  /// Gives the part of `cost` that the credit does not cover.
  Seconds pay(Seconds cost);

  Nanos last_miss_{};
  Seconds credit_{};
  Seconds overdraft_{};
  Bytes peak_live_ = 0;
  Bytes margin_ = 0;
  Bytes settled_peak_ = 0;    // the peak when it had last risen by a hundredth
  Seconds since_settling_{};  // what moves have cost since then, beyond their share of the time
};

}  // namespace tally
