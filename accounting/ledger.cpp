#include "accounting/ledger.h"

namespace tally {
namespace {

void keep_peaks(Tally& into, const Tally& from) {
  for (const auto peak : {&Tally::peak_requested, &Tally::peak_allocated, &Tally::peak_reserved}) {
    into.*peak = std::max(into.*peak, from.*peak);
  }
}

void add_totals(Tally& into, const Tally& from) {
  for (const auto total : kTallyTotals) into.*total += from.*total;
}

}  // namespace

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

Snapshot Ledger::whole_run() const {
  const std::lock_guard guard(*this);
  Snapshot result;
  for (const auto& [device, account] : accounts_) {
    Tally& tally = result.devices[device] = account.tally;
    keep_peaks(tally, account.before_resets);
    add_totals(tally, account.before_resets);
  }
  return result;
}

Census Ledger::census(Device device) const {
  const std::lock_guard guard(mutex_);
  const auto found = accounts_.find(device);
  if (found == accounts_.end()) return {};
  const std::lock_guard counting(found->second.mutex);
  return found->second.census;
}

void Ledger::reset_peaks(Selection selection) {
  const std::lock_guard guard(*this);
  for (auto& [device, account] : accounts_) {
    if (!selection.contains(device)) continue;
    Tally& tally = account.tally;
    keep_peaks(account.before_resets, tally);
    account.census.reset_peaks();
    tally.peak_requested = tally.requested;
    tally.peak_allocated = tally.allocated;
    tally.peak_reserved = tally.reserved;
  }
}

void Ledger::reset_totals(Selection selection) {
  const std::lock_guard guard(*this);
  for (auto& [device, account] : accounts_) {
    if (!selection.contains(device)) continue;
    add_totals(account.before_resets, account.tally);
    account.census.reset_totals();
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
