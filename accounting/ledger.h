// The exact counts of every device.
// Locks: each account has a mutex, which its owner may use to guard other state too, so that
// counting costs no second lock. The ledger takes its own mutex, then accounts' in device order.
#pragma once

#include <map>
#include <optional>

#include "accounting/census.h"
#include "accounting/device.h"
#include "accounting/mutex.h"
#include "accounting/tally.h"

namespace tally {

/// Aligned so that threads on two devices share no cache line.
struct alignas(64) Account {
  mutable Mutex mutex;
  Tally tally;
  Census census;
  Tally before_resets;  ///< The peaks and totals that resets have taken out of `tally`.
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
  Snapshot whole_run() const;
  /// Empty for a device that has no account.
  Census census(Device device) const;

  /// Lowers the peaks to the present levels.
  void reset_peaks(Selection selection = {});

  /// Zeroes the totals. Levels stay, and so does the progress toward the next release.
  void reset_totals(Selection selection = {});

  /// Stops all counting, for a snapshot.
  void lock() const;
  void unlock() const;

 private:
  mutable Mutex mutex_;
  std::map<Device, Account> accounts_;
};

}  // namespace tally
