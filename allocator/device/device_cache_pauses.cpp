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

void refuse_in_capture(std::string_view action) {
  throw Error(Errc::kCapturing,
              concat("cannot ", action,
                     " while a graph is being captured, which a wait for the device would break"));
}

void DeviceCache::refuse_if_capturing(std::string_view action) {
  if (!captures_.allow_device_wide_call()) refuse_in_capture(action);
}

Bytes DeviceCache::pause(Region region, bool keep, std::uint64_t peers) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  const Turn turn(*this);
  refuse_if_capturing("pause");
  // A page that has moved keeps its memory for as long as its old address is mapped.
  region != nullptr ? reclaimer_.finish_returns() : reclaimer_.flush();

  const PausedPages::Batch batch = begin_pause(region);
  try {
    if (keep) paused_.copies().make_room(batch.blocks);
    if (!batch.runs.empty()) fences_.wait_for_devices(peers);
  } catch (...) {
    paused_.cancel(batch);
    throw;
  }
  try {
    paused_.evict(batch);
  } catch (...) {
    attempt([&]() TALLY_REQUIRES(device_lock) { paused_.restore(batch.runs); });
    throw;
  }
  paused_.prune();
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
  refuse_if_capturing("resume");
  paused_.prune();
  const PausedPages::Runs runs = paused_.paused(region);
  bool flushed = false;
  const std::optional<Bytes> moved =
      with_room([&]() TALLY_REQUIRES(device_lock) { return paused_.restore(runs); }, flushed);
  if (!moved) misses_.out_of_memory(paused_.missing(runs));
  journal_.note_pause(Journal::Kind::kResume, region, *moved);
  return *moved;
}

Bytes DeviceCache::bring_back(std::uint64_t peers) {
  const DeviceLock lock(mutex_);
  refuse_if_forked();
  const Turn turn(*this);
  if (host_pages_.reservations().empty() && !heap_.has_stale_host_pages()) return 0;
  refuse_if_capturing("bring blocks back");
  Bytes moved = host_pages_.finish_move();
  reclaimer_.finish_returns();
  const std::vector<Address> bases = host_pages_.reservations();
  fences_.wait_for_devices(peers);
  bool flushed = false;
  for (const Address base : bases) {
    const std::optional<Bytes> live = with_room(
        [&]() TALLY_REQUIRES(device_lock) { return host_pages_.bring_back(base); }, flushed);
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
  if (forked_ || turn_taken_ || !captures_.allow_device_wide_call()) return;
  const Turn turn(*this);
  paused_.prune();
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

Address DeviceCache::host_copy_of(Address address) {
  const DeviceLock lock(mutex_);
  const Turn turn(*this);
  return paused_.copies().find(address);
}

}  // namespace tally
