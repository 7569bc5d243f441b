// How a DeviceCache changes the pages of live blocks: pause, resume and bring_back.
#include "allocator/device/device_cache.h"
#include "base/attempt.h"
#include "base/text.h"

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

Bytes DeviceCache::pause(Region region, bool keep, std::uint64_t peers) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  const Turn turn(*this);
  const DevicePass pass = demand_pass("pause");
  // A page that has moved keeps its memory for as long as its old address is mapped.
  region != nullptr ? reclaimer_.finish_returns() : reclaimer_.flush(Cause::kSetting);

  const PausedPages::Batch batch = begin_pause(region);
  try {
    if (keep) paused_.copies().make_room(batch.blocks);
    if (!batch.runs.empty()) fences_.synchronize(pass, peers);
  } catch (...) {
    paused_.cancel(pass, batch);
    throw;
  }
  try {
    paused_.evict(pass, batch);
  } catch (...) {
    attempt([&]() TALLY_REQUIRES(device_lock) { paused_.restore(pass, batch.runs); });
    throw;
  }
  paused_.prune(pass, &graph_memory_);
  journal_.note_pause(keep ? Journal::Kind::kPause : Journal::Kind::kPauseAndDrop, region,
                      batch.live);
  return batch.live;
}

PausedPages::Batch DeviceCache::begin_pause(Region region) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  PausedPages::Batch batch = paused_.plan(region);
  for (const PausedPages::Run& run : batch.runs) {
    if (!exports_.is_open_elsewhere(run)) continue;
    const Region own = run.extent->region;
    throw Error(
        Errc::kInvalidArgument,
        concat("cannot pause: another process has memory ",
               own != nullptr ? concat("of the region ", quote(*own)) : "outside the regions",
               " open on ", to_string(device_),
               ", and would keep its old pages. Have that "
               "process drop the shared tensors first"));
  }
  paused_.mark(batch);
  return batch;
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

Bytes DeviceCache::resume(Region region) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  const Turn turn(*this);
  if (paused_.paused(region).empty()) return 0;
  const DevicePass pass = demand_pass("resume");
  paused_.prune(pass, &graph_memory_);
  const PausedPages::Runs runs = paused_.paused(region);
  bool flushed = false;
  const std::optional<Bytes> moved =
      with_room([&]() TALLY_REQUIRES(device_lock) { return paused_.restore(pass, runs); }, flushed);
  if (!moved) misses_.out_of_memory(paused_.missing(runs));
  journal_.note_pause(Journal::Kind::kResume, region, *moved);
  return *moved;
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
  journal_.note_pause(Journal::Kind::kBringBack, nullptr, moved);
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
    paused_.prune(*pass, nullptr);
  }
}

Bytes DeviceCache::unpausable(Region region) {
  const DeviceLock lock(mutex_);
  Bytes bytes = 0;
  for (const auto& [base, extent] : heap_.extents()) {
    if (extent.paged) continue;
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      if (it->state != Range::State::kLive) continue;
      if (region == nullptr || (it->tag != nullptr && it->tag->region == region)) bytes += it->size;
    }
  }
  return bytes;
}

}  // namespace tally
