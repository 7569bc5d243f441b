// How a DeviceCache brings blocks back from the host, and what it lends to a PauseTransaction.
#include "allocator/device/device_cache.h"
#include "base/attempt.h"

namespace tally {

DeviceCache::Turn::Turn(DeviceCache& cache) : taken_(cache.turn_taken_) {
  while (taken_) {
    const DeviceUnlock waiting(cache.mutex_);
    cache.backend_.sleep(std::chrono::microseconds(200));
  }
  taken_ = true;
}

DevicePass DeviceCache::demand_pass(std::string_view action) {
  streams_.discover();
  DevicePass pass = backend_.demand_pass(Gate::kAnyDevice, action);
  reclaimer_.review_graphs();
  return pass;
}

std::optional<Bytes> DeviceCache::with_room(const std::function<Bytes()>& step, bool& flushed) {
  for (;; flushed = true) {
    try {
      return step();
    } catch (const Error& error) {
      if (error.code() != Errc::kOutOfMemory) throw;
    }
    if (flushed) return {};
    reclaimer_.flush();
  }
}

Bytes DeviceCache::bring_back(std::uint64_t peers) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  const Turn turn(*this);
  if (host_pages_.reservations().empty() && !heap_.has_stale_host_pages()) return 0;
  if (journal_.tally().overflowed == 0 && captures_.under_way(Gate::Look::kEverywhere)) return 0;
  const DevicePass pass = demand_pass("bring blocks back");
  Bytes moved = host_pages_.finish_move(pass);
  reclaimer_.finish_returns();
  const std::vector<Address> bases = host_pages_.reservations();
  fences_.synchronize(pass, peers);
  bool flushed = false;
  for (const Address base : bases) {
    const std::optional<Bytes> live = with_room(
        [&]() TALLY_REQUIRES(device_lock) { return host_pages_.bring_back(pass, base); }, flushed);
    if (!live) break;
    moved += *live;
  }
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  pager_.drop_empty_host_extents();
  journal_.note_pause(Journal::Kind::kBringBack, moved);
  return moved;
}

bool DeviceCache::may_have_paused() {
  const DeviceLock lock(mutex_);
  return paused_.may_have_any();
}

void DeviceCache::prune_paused() {
  const DeviceLock lock(mutex_);
  if (forked_ || turn_taken_) return;
  const Turn turn(*this);
  if (const std::optional<DevicePass> pass = backend_.gate()->to_stop(backend_, Gate::kAnyDevice)) {
    if (attempt([&]() TALLY_REQUIRES(device_lock) { paused_.undo(*pass); }))
      paused_.prune(*pass, true);
  }
}

}  // namespace tally
