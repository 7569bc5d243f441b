#include "accounting/tracker.h"

#include <algorithm>

#include "accounting/summary.h"
#include "base/text.h"

namespace tally {

template <typename Change>
void Tracker::change(const Amount& amount, Change step) {
  auto type = std::ranges::find(types_, amount.type);
  if (type == types_.end()) type = types_.insert(type, amount.type);
  const Device device{static_cast<DeviceType>(type - types_.begin()), amount.index};
  ReleaseTrigger& trigger = triggers_[device];
  trigger.configure(threshold_, ReleasePolicy::kStrict);
  Account& account = ledger_.account(device);
  const MutexLock counting(account.mutex);
  step(account.tally, trigger);
}

void Tracker::set_threshold(Bytes threshold) {
  const MutexLock lock(mutex_);
  threshold_ = threshold;
}

void Tracker::allocate(std::span<const Amount> amounts) {
  const MutexLock lock(mutex_);
  for (const Amount& amount : amounts) {
    change(amount, [&](Tally& tally, ReleaseTrigger& /*trigger*/) {
      tally.count_allocation(amount.size, amount.size);
    });
  }
}

std::vector<Tracker::Amount> Tracker::free(std::span<const Amount> amounts) {
  const MutexLock lock(mutex_);
  std::vector<Amount> due;
  for (const Amount& amount : amounts) {
    change(amount, [&](Tally& tally, ReleaseTrigger& trigger) {
      // What was never reported as allocated is freed all the same.
      const Bytes unreported = excess(amount.size, tally.allocated);
      tally.requested += unreported;
      tally.allocated += unreported;
      tally.count_free(amount.size, amount.size);
      if (!amount.releasable || !trigger.threshold_reached(tally)) return;
      due.push_back({amount.type, amount.index, tally.freed_since_release, true});
      trigger.note_release(tally.freed_since_release, {});
      tally.count_release();
    });
  }
  return due;
}

void Tracker::revoke(const Amount& release) {
  const MutexLock lock(mutex_);
  change(release, [&](Tally& tally, ReleaseTrigger& /*trigger*/) {
    if (tally.releases == 0) return;  // reset meanwhile
    --tally.releases;
    tally.freed_since_release += release.size;
  });
}

Tally Tracker::sum(const std::optional<std::string>& type, std::optional<int> index) const {
  const MutexLock lock(mutex_);
  if (!type) return ledger_.snapshot().sum();
  const auto known = static_cast<DeviceType>(std::ranges::find(types_, *type) - types_.begin());
  return ledger_.snapshot().sum(index ? Selection(Device{known, *index}) : Selection(known));
}

std::string Tracker::summary(bool colour) const {
  const MutexLock lock(mutex_);
  std::vector<Row> rows{{"device", "allocated", "freed", "releases"}};
  for_each_line(ledger_.snapshot(), [&](Device device, bool whole_type,
                                        const Tally& tally) TALLY_REQUIRES(mutex_) {
    const std::string type = printable(types_[static_cast<std::size_t>(device.type)]);
    rows.push_back({whole_type ? concat("all ", type) : concat(type, ":", device.index),
                    format_bytes(tally.allocated), format_bytes(tally.freed_since_release),
                    concat(tally.releases)});
  });
  return format_table(rows, colour);
}

void Tracker::reset() {
  const MutexLock lock(mutex_);
  for (const auto& [device, trigger] : triggers_) {
    Account& account = ledger_.account(device);
    const MutexLock counting(account.mutex);
    account.tally = {};
  }
}

}  // namespace tally
