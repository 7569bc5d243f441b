// One cache as one user of its GPU among others: libraries in the process, and other processes. It
// watches what they hold, leaves them headroom (see memory/headroom.h), and asks them for theirs.
// Lock: the device lock, which is unlocked to ask the driver or a neighbour.
#pragma once

#include <absl/functional/function_ref.h>

#include "accounting/device_shares.h"
#include "accounting/staircase.h"
#include "allocator/device/cache_owner.h"
#include "allocator/reclaim/reclaimer.h"

namespace tally {

class Tenancy {
 public:
  Tenancy(Memory& memory, Streams& streams, Reclaimer& reclaimer, const CacheOwner& owner)
      : memory_(memory), streams_(streams), reclaimer_(reclaimer), owner_(owner) {}

  /// Whether it leaves headroom. Segments cannot go back without a wait for the device.
  bool gives() const TALLY_REQUIRES(device_lock) {
    return memory_.headroom.wanted > 0 && memory_.has_pages && !streams_.table.has_strangers();
  }
  /// Whether anything depends on what the others hold.
  bool watches() const TALLY_REQUIRES(device_lock);

  /// Asks the driver how much is free, which is left out if it will not say.
  std::optional<Bytes> look() TALLY_DEVICE_LOCK_ONLY;
  /// The same, if it watches and that would take next to none of the job's time.
  void glance() TALLY_DEVICE_LOCK_ONLY;
  /// Whether the others have just taken more, and may well go on.
  bool is_pressed() const TALLY_REQUIRES(device_lock);

  /// Starts to return idle pages until there is headroom, but keeps `least` bytes. Does not wait.
  void give_way(Bytes least) TALLY_DEVICE_LOCK_ONLY;
  /// The idle bytes above which give_way() is worth a call.
  Bytes gives_above() const TALLY_REQUIRES(device_lock);
  /// What kept the last give_way() from finding more may have changed.
  void forget_walk() TALLY_REQUIRES(device_lock) { stuck_ = 0; }
  /// The free memory that a neighbour is waiting for. It comes on top of the headroom, debt or not.
  Bytes asked_for TALLY_GUARDED_BY(device_lock) = 0;

  /// For a request of `size` that has failed. Asks the neighbours and calls `retry`, until that
  /// gives true, they have no more, or a second has passed.
  bool ask_neighbours(Bytes size, absl::FunctionRef<bool()> retry) TALLY_DEVICE_LOCK_ONLY;

  DeviceShares shares() TALLY_DEVICE_LOCK_ONLY;
  /// Of all that is outside the cache.
  std::optional<Climb> climb() const TALLY_REQUIRES(device_lock);

 private:
  Bytes lacking() const TALLY_REQUIRES(device_lock);
  void note_outside(Bytes outside, Nanos now) TALLY_REQUIRES(device_lock);

  Memory& memory_;
  Streams& streams_;
  Reclaimer& reclaimer_;
  const CacheOwner& owner_;

  Nanos next_glance_ TALLY_GUARDED_BY(device_lock){};
  Nanos pressed_until_ TALLY_GUARDED_BY(device_lock){};
  Bytes stuck_ TALLY_GUARDED_BY(device_lock) = 0;  // idle bytes that the last walk has left
  Staircase outside_ TALLY_GUARDED_BY(device_lock);
};

}  // namespace tally
