// The free device memory that the cache tries to leave for others: libraries in this process, and
// other processes. It works on numbers alone.
//
// Idle memory that goes back for that is a *gift*. A gift that others use costs the job nothing.
// One that the job takes again does, so like all driver time it is a debt (see paging_policy.h),
// and the headroom is ignored until that has been paid off.
//
// Lock: the device lock.
#pragma once

#include <algorithm>

#include "base/bytes.h"
#include "base/nanos.h"

namespace tally {

class Headroom {
 public:
  /// For the setting `auto`. A NCCL communicator has been reported to take 0.5 to 0.7 GiB
  /// (NVIDIA/nccl#964), which leaves enough for a cuBLAS handle. Small GPUs have smaller ones.
  static Bytes usual(Bytes capacity) { return std::min(kGiB, capacity / 20); }

  Bytes wanted = 0;
  /// What the cache could hold if it left nothing, when the driver was last asked.
  Bytes available = kUnlimited;

  /// How much of the headroom is missing while the cache holds `reserved`, unless there is a debt.
  Bytes lacking(Bytes reserved, Nanos now) const {
    return now >= paid_at_ ? excess(wanted, excess(available, reserved)) : 0;
  }
  bool is_in_debt(Nanos now) const { return now < paid_at_; }
  void charge(Nanos cost, Nanos now) { paid_at_ = std::max(paid_at_, now) + cost * kTimeForCost; }

  /// So much of the memory that is leaving is a gift.
  Bytes promised = 0;

  /// `size` bytes have gone back. Says how many of them were a gift.
  Bytes note_return(Bytes size, Nanos took) {
    const Bytes gift = std::min(size, promised);
    promised -= gift;
    given_ += gift;
    giving_took_ += part_of(took, gift, size);
    return gift;
  }

  void note_growth(Bytes size, Nanos took, Nanos now) {
    const Bytes taken_again = std::min(size, given_);
    if (taken_again == 0) return;
    const Nanos giving = part_of(giving_took_, taken_again, given_);
    given_ -= taken_again;
    giving_took_ -= giving;
    charge(giving + part_of(took, taken_again, size), now);
  }

 private:
  /// 0.1% of the time. A job's first gift comes on top of that.
  static constexpr int kTimeForCost = 1000;

  static Nanos part_of(Nanos time, Bytes part, Bytes whole) {
    const double share = part > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
    return std::chrono::duration_cast<Nanos>(time * share);
  }

  Bytes given_ = 0;  // and not taken again
  Nanos giving_took_{};
  Nanos paid_at_{};
};

}  // namespace tally
