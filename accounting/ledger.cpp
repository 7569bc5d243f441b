#include "accounting/ledger.h"

namespace tally {

Tally Snapshot::sum(Selection selection) const {
  Tally total;
  for (const auto& [device, tally] : devices) {
    if (selection.contains(device)) total += tally;
  }
  return total;
}

Account& Ledger::account(Device device) {
  const std::lock_guard guard(mutex_);
  return accounts_[device];
}

Snapshot Ledger::snapshot() const {
  const std::lock_guard guard(*this);
  Snapshot result;
  for (const auto& [device, account] : accounts_) result.devices.emplace(device, account.tally);
  return result;
}

void Ledger::reset_peaks(Selection selection) {
  const std::lock_guard guard(*this);
  for (auto& [device, account] : accounts_) {
    if (!selection.contains(device)) continue;
    Tally& tally = account.tally;
    tally.peak_requested = tally.requested;
    tally.peak_allocated = tally.allocated;
    tally.peak_reserved = tally.reserved;
  }
}

void Ledger::reset_totals(Selection selection) {
  const std::lock_guard guard(*this);
  for (auto& [device, account] : accounts_) {
    if (!selection.contains(device)) continue;
    for (const auto total : kTallyTotals) account.tally.*total = 0;
  }
}

void Ledger::lock() const {
  mutex_.lock();
  for (const auto& [device, account] : accounts_) account.mutex.lock();
}

void Ledger::unlock() const {
  for (const auto& [device, account] : accounts_) account.mutex.unlock();
  mutex_.unlock();
}

}  // namespace tally
