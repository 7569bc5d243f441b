// The exact counts of every device.
// Locks: each account has a mutex, which is also its device's lock. The ledger takes its own mutex
// first, and then the accounts' in device order.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "accounting/event_ring.h"
#include "accounting/statistics.h"
#include "accounting/tally.h"
#include "base/device.h"
#include "base/fixed_text.h"
#include "base/mutex.h"

namespace tally {

/// A recent copy of one device's counts, in memory that other processes can read.
struct Mirror {
  Tally tally;  ///< As it would be had nobody reset it.
  Nanos driver_time{};
  Bytes given_to_others = 0;
  Nanos waited_for_others{};
  FixedText<160> paused_names;  ///< What the latest pause or resume has left paused.
};

/// Aligned so that threads on two devices share no cache line.
struct alignas(64) Account {
  mutable Mutex mutex;
  Tally tally TALLY_GUARDED_BY(mutex);
  Statistics statistics TALLY_GUARDED_BY(mutex);
  EventRing events TALLY_GUARDED_BY(mutex);
  /// The peaks and totals that resets have taken out of `tally`.
  Tally before_resets TALLY_GUARDED_BY(mutex);
  Nanos driver_time TALLY_GUARDED_BY(mutex){};  ///< In its memory calls. Never reset.
  Bytes given_to_others TALLY_GUARDED_BY(mutex) =
      0;  ///< For headroom, or on being asked. Never reset.
  Nanos waited_for_others TALLY_GUARDED_BY(mutex){};  ///< To give theirs. Never reset.
  Mirror* mirror TALLY_GUARDED_BY(mutex) = nullptr;
  decltype(Mirror::paused_names) paused_names TALLY_GUARDED_BY(mutex);

  Tally whole_run() const TALLY_REQUIRES(mutex);
  Mirror figures() const TALLY_REQUIRES(mutex) {
    return {whole_run(), driver_time, given_to_others, waited_for_others, paused_names};
  }
  void refresh_mirror() const TALLY_REQUIRES(mutex) { *mirror = figures(); }
};

/// All devices, the devices of one type, or one device.
class Selection {
 public:
  Selection() = default;
  Selection(DeviceType type) : type_(type) {}
  Selection(Device device) : type_(device.type), index_(device.index) {}

  bool contains(Device device) const {
    return type_.value_or(device.type) == device.type &&
           index_.value_or(device.index) == device.index;
  }

 private:
  std::optional<DeviceType> type_;
  std::optional<int> index_;
};

/// Every device's counts at one instant.
struct Snapshot {
  std::map<Device, Tally> devices;

  Tally sum(Selection selection = {}) const;
};

class Ledger {
 public:
  /// Opens the account on first use. It keeps its address for the ledger's life.
  Account& account(Device device);

  Snapshot snapshot() const;
  /// The same, with the peaks and totals as they would be had nobody reset them.
  std::map<Device, Mirror> whole_run() const;
  /// Empty for a device that has no account.
  Statistics statistics(Device device) const;

  /// Lowers the peaks to the present levels.
  void reset_peaks(Selection selection = {});

  /// Zeroes the totals. Levels stay, and so does the progress toward the next release.
  void reset_totals(Selection selection = {});

  /// The device's journal refreshes it at each miss, each failure and each round of maintenance.
  void set_mirror(Device device, Mirror& mirror);
  void refresh_mirrors() const;
  void drop_mirrors();

  // For EventReader.
  struct RingUse {
    std::size_t capacity = 0;
    EventRing::Annotator annotator = nullptr;
    Bytes least_block = 0;
  };
  /// Keeps every device's ring on until stop_rings() is called with the same object. Gives each
  /// ring's count() at this moment.
  std::map<Device, std::uint64_t> start_rings(const RingUse& use);
  void stop_rings(const RingUse& use) noexcept;
  void for_each_ring(const std::function<void(Device, const EventRing&)>& visit) const;

 private:
  /// Visits each account while all of them are locked, so that the visits see one instant.
  template <typename Self, typename Visit>
  static void at_one_instant(Self& ledger, Visit visit) TALLY_NO_LOCK_ANALYSIS;
  void configure_ring(Account& account) const noexcept TALLY_REQUIRES(mutex_, account.mutex);

  mutable Mutex mutex_;
  std::map<Device, Account> accounts_ TALLY_GUARDED_BY(mutex_);
  std::vector<const RingUse*> ring_uses_ TALLY_GUARDED_BY(mutex_);
};

}  // namespace tally
