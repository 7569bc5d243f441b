// Says when one device holds more idle memory than `cache_limit` allows.
//
// Idle bytes beside a live block cannot go back, and looking for some that can takes a walk of the
// heap. So after a look the excess has to grow by a part of itself before the next one.
//
// Lock: the device's.
#pragma once

#include <algorithm>

#include "accounting/tally.h"

namespace tally {

class CacheLimit {
 public:
  void configure(Bytes limit) { limit_ = look_above_ = limit; }
  void rearm() { look_above_ = limit_; }

  bool exceeded(const Tally& tally) const { return tally.reserved - tally.allocated > look_above_; }

  /// How many reserved bytes may stay.
  Bytes keep(const Tally& tally) const { return tally.allocated + limit_; }

  /// A look has left `staying` bytes reserved.
  void note_look(const Tally& tally, Bytes staying) {
    const Bytes idle = excess(staying, tally.allocated);
    look_above_ = idle + excess(idle, limit_) / 16;
    // The free of the last block is always worth a look.
    if (tally.allocated > 0) look_above_ = std::min(look_above_, excess(staying, 1));
    look_above_ = std::max(look_above_, limit_);
  }

 private:
  Bytes limit_ = kUnlimited;
  Bytes look_above_ = kUnlimited;
};

}  // namespace tally
