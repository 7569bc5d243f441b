#include "allocator/reclaim/reclaimer.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

/// For Wait::kBounded. The work that a release waits for may itself be waiting for the caller, as
/// one half of a collective does, so the wait has to end.
constexpr Nanos kLongestWait = 500ms;

Epoch newest_in(const RangeList& list) {
  Epoch newest = 0;
  for (const Range* const range : list) newest = std::max(newest, range->epoch);
  return newest;
}

}  // namespace

Reclaimer::Reclaimer(Backend& backend, DeviceMutex& mutex, MappingMutex& mapping_mutex, Heap& heap,
                     Journal& journal, Captures& captures, Fences& fences, PendingBlocks& pending,
                     IdleStreams& idle_streams, Pools& pools, Pager& pager, Segments& segments,
                     MaintenanceSchedule& schedule)
    : backend_(backend),
      mutex_(mutex),
      mapping_mutex_(mapping_mutex),
      heap_(heap),
      journal_(journal),
      captures_(captures),
      fences_(fences),
      pending_(pending),
      idle_streams_(idle_streams),
      pools_(pools),
      pager_(pager),
      segments_(segments),
      schedule_(schedule) {}

Bytes Reclaimer::staying() const {
  Bytes bytes = journal_.tally().reserved;
  for (const Range* const range : heap_.draining()) bytes = excess(bytes, range->size);
  return bytes;
}

Bytes Reclaimer::drain(Keep keep) {
  const Bytes surplus = excess(staying(), keep.bytes);
  const Bytes drained = segments_.drain(surplus, keep.is_limit);
  return drained + pager_.drain(excess(surplus, drained), keep.is_limit);
}

Bytes Reclaimer::sweep(Keep keep) {
  pending_.free_finished();
  const Bytes drained = drain(keep);
  if (heap_.draining().empty() && heap_.stale().empty() && heap_.pending().empty()) return 0;
  if (sweep_ && sweep_->keep.bytes < keep.bytes) keep = sweep_->keep;
  sweep_ = {fences_.epoch(), keep, !heap_.pending().empty()};
  schedule_.note_new_draining();
  fences_.fence(sweep_->epoch);
  return drained;
}

void Reclaimer::set_keep(Keep keep) {
  if (sweep_) sweep_->keep = keep;
}

void Reclaimer::catch_up(Epoch epoch) {
  const bool too_many_streams = idle_streams_.too_many();
  epoch = std::max({epoch, newest_in(heap_.stale()), newest_in(heap_.draining()),
                    sweep_ ? sweep_->epoch : 0, too_many_streams ? fences_.epoch() : 0});
  if (epoch > fences_.safe()) fences_.fence(epoch);
  attempt([this]() TALLY_REQUIRES(device_lock) { fences_.fence_destroyed(); });
  attempt([this]() TALLY_REQUIRES(device_lock) { fences_.poll(); });
  if (const Epoch to_fence = pending_.free_finished()) {
    fences_.fence(to_fence);
    pending_.free_finished();
  }
  if (too_many_streams) idle_streams_.forget();
  // Unmapping would do a capture no harm, but users are promised that no release runs during one.
  if (captures_.any_known()) return;
  if (sweep_ && sweep_->epoch <= fences_.safe()) {
    const Sweep ended = *std::exchange(sweep_, std::nullopt);
    if (ended.again && drain(ended.keep) > 0) {
      sweep_ = {newest_in(heap_.draining()), ended.keep, false};
    }
  }
  pager_.unmap_safe();
}

void Reclaimer::catch_up_if_needed(StreamState* caller) {
  if (!draining() && heap_.stale().empty() && heap_.pending().empty() &&
      !idle_streams_.too_many()) {
    return;
  }
  if (mapping_mutex_.try_lock()) {
    const MappingLock mapping(mapping_mutex_, std::adopt_lock);
    catch_up();
  }
  free_segments(caller, false);
}

// Freeing a segment waits for the whole device. So it is done only if the streams have just been
// waited for anyway, or are idle.
void Reclaimer::free_segments(StreamState* caller, bool just_waited) {
  if (!segments_.any_ready()) return;
  if (just_waited ? captures_.any_found() : !fences_.all_idle(caller)) return;
  segments_.free_drained();
  pools_.drop_finished();
}

void Reclaimer::return_all(StreamState* caller, Wait wait) {
  if (wait != Wait::kNever) journal_.count_wait_for_all_streams();
  if (wait == Wait::kUntilDone) fences_.wait_for_destroyed();
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    sweep({0, true});
  }
  // The second round is for blocks that were pending in the first, if their memory has a later
  // epoch.
  for (int round = 0; round < 2 && sweep_; ++round) {
    const Epoch epoch = sweep_->epoch;
    if (wait == Wait::kUntilDone) {
      fences_.fence(epoch);
      fences_.wait(epoch);
    } else if (wait == Wait::kBounded && round == 0 && fences_.fence(epoch)) {
      fences_.wait_at_most(epoch, kLongestWait);
    }
    {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      catch_up();
    }
    free_segments(caller, wait != Wait::kNever && fences_.safe() >= epoch);
  }
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    pager_.unmap_safe();
    pager_.drop_empty_regions();
  }
  pools_.drop_finished();
}

void Reclaimer::flush() {
  return_all(nullptr, Wait::kUntilDone);
  while (segments_.being_freed()) {
    const DeviceUnlock waiting(mutex_);
    backend_.pause(100us);
  }
}

void Reclaimer::trim(StreamState& caller) {
  if (captures_.any_found()) return;
  segments_.drain(kUnlimited);
  if (heap_.draining().empty()) return;
  schedule_.run_at_next_call();
  const Epoch epoch = newest_in(heap_.draining());
  attempt([&]() TALLY_REQUIRES(device_lock) {
    if (fences_.fence(epoch)) fences_.wait_at_most(epoch, kLongestWait);
    free_segments(&caller, fences_.safe() >= epoch);
  });
}

void Reclaimer::retire_pools() {
  // What a failure leaves goes back at the next release.
  attempt([this]() TALLY_REQUIRES(device_lock) {
    if (segments_.drain(0) > 0) schedule_.note_new_draining();
  });
  pools_.drop_finished();
}

void Reclaimer::return_pools() {
  // The second round is for segments that had pending blocks in the first.
  for (int round = 0; round < 2; ++round) {
    if (!pools_.any_unreferenced() || captures_.any_found()) break;
    fences_.wait_for_destroyed();
    fences_.fence_and_wait();
    pending_.free_finished();
    free_segments(nullptr, true);
    if (segments_.drain(0) == 0) break;
    schedule_.run_at_next_call();
  }
}

}  // namespace tally
