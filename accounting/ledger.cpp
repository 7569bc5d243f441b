#include "accounting/ledger.h"

namespace tally {
namespace {

void keep_peaks(Tally& into, const Tally& from) {
  for (const auto peak : {&Tally::peak_requested, &Tally::peak_allocated, &Tally::peak_reserved,
                          &Tally::peak_overflowed}) {
    into.*peak = std::max(into.*peak, from.*peak);
  }
}

void add_totals(Tally& into, const Tally& from) {
  for (const auto total : kTallyTotals) into.*total += from.*total;
}

}  // namespace

Tally Account::whole_run() const {
  Tally whole = tally;
  keep_peaks(whole, before_resets);
  add_totals(whole, before_resets);
  return whole;
}

Tally Snapshot::sum(Selection selection) const {
  Tally total;
  for (const auto& [device, tally] : devices) {
    if (selection.contains(device)) total += tally;
  }
  return total;
}

template <typename Self, typename Visit>
void Ledger::at_one_instant(Self& ledger, Visit visit) {
  const MutexLock lock(ledger.mutex_);
  std::vector<std::unique_lock<Mutex>> locks;
  locks.reserve(ledger.accounts_.size());
  for (const auto& [device, account] : ledger.accounts_) locks.emplace_back(account.mutex);
  for (auto& [device, account] : ledger.accounts_) visit(device, account);
}

Account& Ledger::account(Device device) {
  const MutexLock lock(mutex_);
  const auto [entry, added] = accounts_.try_emplace(device);
  Account& account = entry->second;
  if (added) {
    const MutexLock counting(account.mutex);
    configure_ring(account);
  }
  return account;
}

Snapshot Ledger::snapshot() const {
  Snapshot result;
  at_one_instant(*this, [&](Device device, const Account& account) TALLY_REQUIRES(account.mutex) {
    result.devices.emplace(device, account.tally);
  });
  return result;
}

std::map<Device, Mirror> Ledger::whole_run() const {
  std::map<Device, Mirror> result;
  at_one_instant(*this, [&](Device device, const Account& account) TALLY_REQUIRES(account.mutex) {
    result.emplace(device, account.figures());
  });
  return result;
}

Statistics Ledger::statistics(Device device) const {
  const MutexLock lock(mutex_);
  const auto found = accounts_.find(device);
  if (found == accounts_.end()) return {};
  const Account& account = found->second;
  const MutexLock counting(account.mutex);
  return account.statistics;
}

void Ledger::reset_peaks(Selection selection) {
  at_one_instant(*this, [&](Device device, Account& account) TALLY_REQUIRES(account.mutex) {
    if (!selection.contains(device)) return;
    Tally& tally = account.tally;
    keep_peaks(account.before_resets, tally);
    account.statistics.reset_peaks();
    tally.peak_requested = tally.requested;
    tally.peak_overflowed = tally.overflowed;
    tally.peak_allocated = tally.allocated;
    tally.peak_reserved = tally.reserved;
  });
}

void Ledger::reset_totals(Selection selection) {
  at_one_instant(*this, [&](Device device, Account& account) TALLY_REQUIRES(account.mutex) {
    if (!selection.contains(device)) return;
    add_totals(account.before_resets, account.tally);
    account.statistics.reset_totals();
    for (const auto total : kTallyTotals) account.tally.*total = 0;
  });
}

void Ledger::set_mirror(Device device, Mirror& mirror) {
  Account& mirrored = account(device);
  const MutexLock lock(mirrored.mutex);
  mirrored.mirror = &mirror;
}

void Ledger::refresh_mirrors() const {
  const MutexLock lock(mutex_);
  for (const auto& [device, account] : accounts_) {
    const MutexLock counting(account.mutex);
    if (account.mirror != nullptr) account.refresh_mirror();
  }
}

void Ledger::drop_mirrors() {
  const MutexLock lock(mutex_);
  for (auto& [device, account] : accounts_) {
    const MutexLock counting(account.mutex);
    account.mirror = nullptr;
  }
}

void Ledger::configure_ring(Account& account) const noexcept {
  RingUse all{.least_block = kUnlimited};
  for (const RingUse* const use : ring_uses_) {
    all.capacity = std::max(all.capacity, use->capacity);
    all.least_block = std::min(all.least_block, use->least_block);
    if (use->annotator != nullptr) all.annotator = use->annotator;
  }
  account.events.configure(all.capacity, all.annotator, all.least_block);
}

std::map<Device, std::uint64_t> Ledger::start_rings(const RingUse& use) {
  const MutexLock lock(mutex_);
  // Whatever can fail comes before the first ring is changed.
  std::map<Device, std::uint64_t> counts;
  for (const auto& entry : accounts_) counts[entry.first];
  ring_uses_.push_back(&use);
  for (auto& [device, account] : accounts_) {
    const MutexLock counting(account.mutex);
    configure_ring(account);
    counts.at(device) = account.events.count();
  }
  return counts;
}

void Ledger::stop_rings(const RingUse& use) noexcept {
  const MutexLock lock(mutex_);
  std::erase(ring_uses_, &use);
  for (auto& [device, account] : accounts_) {
    const MutexLock counting(account.mutex);
    configure_ring(account);
  }
}

void Ledger::for_each_ring(const std::function<void(Device, const EventRing&)>& visit) const {
  at_one_instant(*this, [&](Device device, const Account& account)
                            TALLY_REQUIRES(account.mutex) { visit(device, account.events); });
}

}  // namespace tally
