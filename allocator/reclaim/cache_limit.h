// Says when one device holds more idle memory than `cache_limit` allows.
//
// Idle bytes that share a page with a live block cannot go back, and finding those that can takes a
// walk of the heap. So after one walk, the excess has to grow by a sixteenth before the next.
//
// Lock: the device lock.
#pragma once

#include <algorithm>

#include "accounting/tally.h"

namespace tally {

class CacheLimit {
 public:
  void configure(Bytes limit) { limit_ = walk_above_ = limit; }
  /// The cache has grown, so the last walk says nothing any more.
  void forget_walk() { walk_above_ = limit_; }

  /// The idle bytes above which a walk is due.
  Bytes walk_above() const { return walk_above_; }
  bool exceeded(const Tally& tally) const {
    return excess(tally.reserved, tally.on_device()) > walk_above_;
  }

  /// How many reserved bytes may stay.
  Bytes keep(const Tally& tally) const { return tally.on_device() + limit_; }

  /// After a walk, `staying` bytes are reserved and not leaving.
  void note_walk(const Tally& tally, Bytes staying) {
    const Bytes idle = excess(staying, tally.on_device());
    walk_above_ = idle + excess(idle, limit_) / 16;
    // The free of the last block is always worth a walk.
    if (tally.on_device() > 0) walk_above_ = std::min(walk_above_, excess(staying, 1));
    walk_above_ = std::max(walk_above_, limit_);
  }

 private:
  Bytes limit_ = kUnlimited;
  Bytes walk_above_ = kUnlimited;
};

}  // namespace tally
