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

// One call may run maintenance and then miss twice. Together these stay under 5 ms.
constexpr Nanos kSliceInMaintenance = 3ms;
constexpr Nanos kSliceInMiss = 300us;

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

bool Reclaimer::draining_cache() const {
  for (const Range* const range : heap_.draining()) {
    if (is_cache(range->extent->pool)) return true;
  }
  return sweep_ || heap_.has_stale_host_pages();
}

Slice Reclaimer::slice(Nanos length) const {
  return {backend_, urgent_ ? std::nullopt : std::optional(length)};
}

void Reclaimer::note_end_of(const Slice& slice) {
  out_of_time_ = slice.used_up();
  if (out_of_time_) schedule_.note_new_draining();
  urgent_ &= draining_cache();
}

Bytes Reclaimer::drain(Pool& pool) {
  return segments_.drain(pool) + pager_.drain(pool);
}

Bytes Reclaimer::drain_released_pools() {
  Bytes drained = 0;
  for (auto& [id, pool] : pools_.released()) drained += drain(pool);
  return drained;
}

Bytes Reclaimer::drain(Keep keep) {
  Bytes drained = drain_released_pools();
  if (keep.plain_pools_too) {
    for (auto& [id, pool] : pools_.referenced()) drained += pool.is_plain() ? drain(pool) : 0;
  }
  const Bytes surplus = excess(staying(), keep.bytes);
  const Bytes in_segments = segments_.drain(surplus, keep.is_limit);
  return drained + in_segments + pager_.drain(excess(surplus, in_segments), keep.is_limit);
}

Bytes Reclaimer::sweep(Keep keep) {
  pending_.free_finished();
  const Bytes drained = drain(keep);
  if (heap_.draining().empty() && heap_.stale().empty() && heap_.pending().empty()) return 0;
  if (sweep_ && sweep_->keep.bytes < keep.bytes) keep = sweep_->keep;
  sweep_ = {fences_.epoch(), keep, !heap_.pending().empty()};
  urgent_ |= keep.is_limit;
  schedule_.note_new_draining();
  fences_.fence(sweep_->epoch);
  return drained;
}

void Reclaimer::set_keep(Keep keep) {
  if (sweep_) sweep_->keep = keep;
}

void Reclaimer::catch_up(Epoch epoch) {
  Slice time = slice(kSliceInMiss);
  catch_up(epoch, time);
  note_end_of(time);
}

void Reclaimer::catch_up(Epoch epoch, Slice& slice) {
  const bool too_many_streams = idle_streams_.too_many();
  epoch = std::max({epoch, heap_.last_leaving(), sweep_ ? sweep_->epoch : 0,
                    too_many_streams ? fences_.epoch() : 0});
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
      sweep_ = {heap_.last_leaving(), ended.keep, false};
    }
  }
  pager_.unmap(fences_.safe(), false, slice);
}

void Reclaimer::catch_up_if_needed(Caller caller) {
  const bool waiting = !heap_.stale().empty() || !heap_.pending().empty();
  if (!draining() && !idle_streams_.too_many() &&
      !(waiting && (out_of_time_ || fences_.take_turn()))) {
    out_of_time_ = false;
    return;
  }
  Slice time = slice(kSliceInMaintenance);
  if (mapping_mutex_.try_lock()) {
    const MappingLock mapping(mapping_mutex_, std::adopt_lock);
    catch_up(0, time);
  }
  return_with_device_wait(caller, false, time);
  note_end_of(time);
}

// Freeing a segment waits for the whole device, and so does unmapping what a graph may still use.
// So they are done only if the streams have just been waited for anyway, or are idle.
void Reclaimer::return_with_device_wait(Caller caller, bool just_waited, Slice& slice) {
  const Epoch safe = fences_.safe();
  bool segments = false;
  bool pool_pages = false;
  bool graph_pages = false;
  for (const Range* const range : heap_.draining()) {
    const Extent& extent = *range->extent;
    if (!can_go(*range, safe) || (caller.is_timer && !is_cache(extent.pool))) continue;
    segments |= !extent.paged;
    if (!extent.paged || extent.pool == nullptr) continue;
    pool_pages = true;
    graph_pages |= extent.pool->may_be_replaying();
  }
  if (!segments && !pool_pages) return;
  if (just_waited ? captures_.any_found() : !fences_.all_idle(caller.stream)) return;
  if (segments) segments_.free_drained(safe, !caller.is_timer, slice);
  if (pool_pages) unmap_pools(safe, graph_pages, slice);
  if (!caller.is_timer) pools_.drop_finished();
}

// PyTorch may replay a graph on a stream that we have never seen, and drop it before it has ended.
// What other threads drain during the wait for that has a later epoch than `safe`.
void Reclaimer::unmap_pools(Epoch safe, bool wait_for_device, Slice& slice) {
  if (wait_for_device && !fences_.wait_for_device()) return;
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  if (captures_.any_known()) return;
  pager_.unmap(safe, true, slice);
  pager_.drop_empty_extents_of_released_pools();
}

void Reclaimer::return_all(Caller caller, Wait wait) {
  Slice endless(backend_, std::nullopt);
  if (wait != Wait::kNever) journal_.count_wait_for_all_streams();
  if (wait == Wait::kUntilDone) fences_.wait_for_destroyed();
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    sweep({0, true, wait == Wait::kUntilDone});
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
      catch_up(0, endless);
    }
    return_with_device_wait(caller, wait != Wait::kNever && fences_.safe() >= epoch, endless);
  }
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    pager_.unmap(fences_.safe(), false, endless);
    pager_.drop_empty_extents();
  }
  note_end_of(endless);
  if (!caller.is_timer) pools_.drop_finished();
}

void Reclaimer::flush() {
  return_all({}, Wait::kUntilDone);
  while (segments_.being_freed()) {
    const DeviceUnlock waiting(mutex_);
    backend_.sleep(100us);
  }
}

void Reclaimer::finish_returns() {
  Slice endless(backend_, std::nullopt);
  fences_.wait_for_destroyed();
  fences_.fence_and_wait();
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    catch_up(0, endless);
  }
  return_with_device_wait({}, true, endless);
}

void Reclaimer::trim(StreamState& caller) {
  if (captures_.any_found()) return;
  segments_.drain(kUnlimited);
  if (heap_.draining().empty()) return;
  schedule_.run_at_next_call();
  const Epoch epoch = heap_.last_leaving();
  attempt([&]() TALLY_REQUIRES(device_lock) {
    if (fences_.fence(epoch)) fences_.wait_at_most(epoch, kLongestWait);
    Slice endless(backend_, std::nullopt);
    return_with_device_wait({&caller}, fences_.safe() >= epoch, endless);
  });
}

void Reclaimer::retire(Pool& pool) {
  if (pool.extents > 0) {
    const Pools::Hold hold(pools_, &pool);
    // What a failure leaves goes back at the next release.
    attempt([&]() TALLY_REQUIRES(device_lock) {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      if (drain(pool) > 0) schedule_.note_new_draining();
      if (!captures_.any_known()) pager_.drop_empty_extents(pool);
    });
  }
  pools_.drop_finished();
}

void Reclaimer::return_pools() {
  Slice endless(backend_, std::nullopt);
  // The second round is for memory that had pending blocks in the first.
  for (int round = 0; round < 2; ++round) {
    if (pools_.released().empty() || captures_.any_found()) break;
    fences_.wait_for_destroyed();
    fences_.fence_and_wait();
    pending_.free_finished();
    return_with_device_wait({}, true, endless);
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    if (drain_released_pools() == 0) break;
    schedule_.run_at_next_call();
  }
}

}  // namespace tally
