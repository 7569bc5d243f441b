// A ledger and its release triggers, for bytes that a user reports and no allocator of ours
// handles. Devices may be of any type, and go by the user's names for them. Lock: its own, before
// the ledger's.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "accounting/ledger.h"
#include "accounting/release_trigger.h"
#include "base/mutex.h"

namespace tally {

class Tracker {
 public:
  struct Amount {
    std::string type;
    int index = 0;
    Bytes size = 0;
    bool releasable = false;  ///< Whether the caller could release this device now.
  };

  /// 0 turns releases off.
  void set_threshold(Bytes threshold);

  void allocate(std::span<const Amount> amounts);

  /// Gives the devices that the caller must now release, each with the freed bytes that this has
  /// taken off its count. They count as released already, so no other thread is given them too.
  std::vector<Amount> free(std::span<const Amount> amounts);
  /// Takes back one of those releases, which has failed.
  void revoke(const Amount& release);

  /// Of all devices, of a type, or of one device.
  Tally sum(const std::optional<std::string>& type, std::optional<int> index) const;
  std::string summary(bool colour) const;
  void reset();

 private:
  template <typename Change>
  void change(const Amount& amount, Change step) TALLY_REQUIRES(mutex_);

  mutable Mutex mutex_;
  std::vector<std::string> types_
      TALLY_GUARDED_BY(mutex_);  // a DeviceType here is an index into this
  Ledger ledger_;
  std::map<Device, ReleaseTrigger> triggers_ TALLY_GUARDED_BY(mutex_);
  Bytes threshold_ TALLY_GUARDED_BY(mutex_) = 0;
};

}  // namespace tally
