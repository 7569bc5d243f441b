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
                     GraphMemory& graph_memory, const StreamTable& streams, Journal& journal,
                     Captures& captures, Fences& fences, PendingBlocks& pending,
                     IdleStreams& idle_streams, Pools& pools, Pager& pager, Segments& segments,
                     MaintenanceSchedule& schedule)
    : backend_(backend),
      mutex_(mutex),
      mapping_mutex_(mapping_mutex),
      heap_(heap),
      graph_memory_(graph_memory),
      streams_(streams),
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
  may_wait_ &= draining();
}

void Reclaimer::review_graphs() {
  const auto capturing = [this]() TALLY_REQUIRES(device_lock) { return captures_.under_way(); };
  // The memory counts as freed now, so that it waits for every replay that has been queued.
  const auto note_use = [this](Range& range) TALLY_REQUIRES(device_lock) {
    using enum Range::State;
    if (range.state != kFree && range.state != kPending && range.state != kSetAside) return;
    range.epoch = range.free_list != nullptr ? streams_.stamp_free(*range.free_list->stream)
                                             : streams_.epoch();
  };
  graph_memory_.review(heap_, capturing, note_use);
}

Bytes Reclaimer::drain(Pool& pool, Cause cause) {
  if (!may_wait(cause) && (pool.may_be_replaying() || streams_.has_strangers())) return 0;
  const Bytes in_segments = may_wait(cause) ? segments_.drain(pool, spared_by(cause)) : 0;
  return in_segments + pager_.drain(pool, spared_by(cause));
}

void Reclaimer::note_drained(Cause cause) {
  may_wait_ |= may_wait(cause);
  if (cause != Cause::kRequest) return;
  for (const Range* const it : heap_.draining()) graph_memory_.give_up({it->address, it->end()});
}

Bytes Reclaimer::drain(Keep keep) {
  const Cause cause = keep.cause;
  if (!may_wait(cause) && streams_.has_strangers()) return 0;
  may_wait_ |= may_wait(cause);
  review_graphs();
  pools_.release_graph_pools(cause == Cause::kRequest && !captures_.under_way());
  Bytes drained = 0;
  for (auto& [id, pool] : pools_.released()) drained += drain(pool, cause);
  if (cause == Cause::kRequest && !streams_.steps_aside()) {
    for (auto& [id, pool] : pools_.referenced())
      drained += pool.is_plain() ? drain(pool, cause) : 0;
  }
  const Bytes surplus = excess(staying(), keep.bytes);
  const Bytes in_segments =
      may_wait(cause) ? segments_.drain(surplus, keep.is_limit, spared_by(cause)) : 0;
  drained +=
      in_segments + pager_.drain(excess(surplus, in_segments), keep.is_limit, spared_by(cause));
  note_drained(cause);
  return drained;
}

Bytes Reclaimer::sweep(Keep keep) {
  pending_.free_finished();
  const Bytes drained = drain(keep);
  if (heap_.draining().empty() && heap_.stale().empty() && heap_.pending().empty()) return 0;
  if (drained == 0 && !may_wait(keep.cause) && streams_.has_strangers()) return 0;
  if (sweep_ && sweep_->keep.bytes < keep.bytes) keep = sweep_->keep;
  // What becomes idle after a request has returned is no part of it.
  keep.cause = std::min(keep.cause, Cause::kSetting);
  sweep_ = {fences_.epoch(), keep, !heap_.pending().empty()};
  urgent_ |= keep.is_limit;
  schedule_.note_new_draining();
  fences_.fence(sweep_->epoch);
  return drained;
}

void Reclaimer::set_keep(Bytes limit) {
  if (sweep_) sweep_->keep = {limit, true, sweep_->keep.cause};
}

void Reclaimer::catch_up(Epoch epoch, Bytes at_stake) {
  Slice time = slice(kSliceInMiss);
  catch_up(epoch, at_stake, time);
  note_end_of(time);
}

void Reclaimer::catch_up(Epoch epoch, Bytes at_stake, Slice& slice) {
  review_graphs();
  const bool too_many_streams = idle_streams_.too_many();
  epoch = std::max({epoch, heap_.last_leaving(), sweep_ ? sweep_->epoch : 0,
                    too_many_streams ? fences_.epoch() : 0});
  if (epoch > fences_.passed_by_known()) fences_.fence(epoch, at_stake);
  attempt([this]() TALLY_REQUIRES(device_lock) { fences_.poll(); });
  if (const Epoch to_fence = pending_.free_finished()) {
    fences_.fence(to_fence, 0);
    attempt([this]() TALLY_REQUIRES(device_lock) { fences_.poll(); });
    pending_.free_finished();
  }
  if (too_many_streams) idle_streams_.forget();
  // Unmapping would do a capture no harm, but users are promised that no release runs during one.
  if (captures_.under_way()) return;
  if (sweep_ && sweep_->epoch <= fences_.passed_by_known()) {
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
    catch_up(0, 0, time);
  }
  return_with_device_wait(caller, false, time);
  note_end_of(time);
}

// A wait for the whole device, which freeing a segment includes, is made only if the known streams
// have just been waited for anyway, or are idle.
void Reclaimer::return_with_device_wait(Caller caller, bool just_waited, Slice& slice) {
  const Epoch passed = fences_.passed_by_known();
  const Epoch safe = fences_.safe();
  bool segments = false;
  bool pool_pages = false;
  bool needs_wait = false;
  for (const Range* const range : heap_.draining()) {
    const Extent& extent = *range->extent;
    if (!can_go(*range, passed) || (caller.is_timer && !is_cache(extent.pool))) continue;
    segments |= !extent.paged;
    pool_pages |= extent.paged && extent.pool != nullptr;
    needs_wait |= (streams_.has_strangers() && range->epoch > safe) ||
                  may_have_replays(*range, fences_.waited_for());
  }
  if (may_wait_ && (segments || needs_wait) && (just_waited || fences_.all_idle(caller.stream))) {
    if (needs_wait) pool_pages |= fences_.wait_for_device();
    if (const std::optional<WaitPass> pass = segments ? captures_.to_wait() : std::nullopt) {
      segments_.free_drained(*pass, fences_.safe(), !caller.is_timer, slice);
    }
  }
  if (pool_pages) unmap_pools(slice);
  if (!caller.is_timer) pools_.drop_finished();
}

void Reclaimer::unmap_pools(Slice& slice) {
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  if (captures_.under_way()) return;
  pager_.unmap(fences_.safe(), true, slice);
  pager_.drop_empty_extents_of_released_pools();
}

// The driver's own wait is not promised to cover anything, so the known streams are fenced as well.
void Reclaimer::wait_for_all(Epoch epoch) {
  fences_.fence(epoch);
  if (epoch > fences_.waited_for()) fences_.wait_for_device();
  fences_.wait(epoch);
}

void Reclaimer::return_all(Caller caller, Wait wait, Cause cause) {
  Slice endless(backend_, std::nullopt);
  std::optional<Fences::UntilDeviceWait> holding_back;
  if (wait != Wait::kNever) journal_.count_wait_for_all_streams();
  if (wait == Wait::kUntilDone) {
    fences_.wait_for_destroyed();
    holding_back.emplace(fences_);
  }
  // The second round is for blocks that were pending in the first.
  for (int round = 0; round < 2; ++round) {
    bool had_pending = false;
    if (round == 0 || wait == Wait::kUntilDone) {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      sweep({0, true, cause});
      had_pending = !heap_.pending().empty();
    }
    if (!sweep_) break;
    const Epoch epoch = sweep_->epoch;
    if (wait == Wait::kUntilDone) {
      sweep_->again = false;
      wait_for_all(epoch);
    } else if (wait == Wait::kBounded && round == 0 && fences_.fence(epoch)) {
      fences_.wait_at_most(epoch, kLongestWait);
    }
    {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      catch_up(0, kUnlimited, endless);
    }
    return_with_device_wait(caller, wait != Wait::kNever && fences_.passed_by_known() >= epoch,
                            endless);
    if (wait == Wait::kUntilDone && !had_pending) break;
  }
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    pager_.unmap(fences_.safe(), false, endless);
    pager_.drop_empty_extents();
  }
  note_end_of(endless);
  if (!caller.is_timer) pools_.drop_finished();
}

void Reclaimer::flush(Cause cause) {
  return_all({}, Wait::kUntilDone, cause);
  while (segments_.being_freed()) {
    const DeviceUnlock waiting(mutex_);
    backend_.sleep(100us);
  }
}

void Reclaimer::finish_returns() {
  Slice endless(backend_, std::nullopt);
  fences_.wait_for_destroyed();
  wait_for_all(fences_.epoch());
  {
    const MappingLock mapping(mapping_mutex_.lock_in_order());
    catch_up(0, kUnlimited, endless);
  }
  return_with_device_wait({}, true, endless);
}

void Reclaimer::trim(StreamState& caller) {
  if (captures_.under_way(Gate::Look::kEverywhere)) return;
  segments_.drain(kUnlimited, false, &graph_memory_);
  if (heap_.draining().empty()) return;
  note_drained(Cause::kSetting);
  schedule_.run_at_next_call();
  const Epoch epoch = heap_.last_leaving();
  attempt([&]() TALLY_REQUIRES(device_lock) {
    if (fences_.fence(epoch)) fences_.wait_at_most(epoch, kLongestWait);
    Slice endless(backend_, std::nullopt);
    return_with_device_wait({&caller}, fences_.passed_by_known() >= epoch, endless);
  });
}

void Reclaimer::retire(Pool& pool) {
  if (pool.extents > 0) {
    const Pools::Hold hold(pools_, &pool);
    // What this leaves goes back at a later release.
    attempt([&]() TALLY_REQUIRES(device_lock) {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      review_graphs();
      if (drain(pool, Cause::kUnasked) > 0) {
        note_drained(Cause::kUnasked);
        schedule_.note_new_draining();
      }
      if (!captures_.under_way()) pager_.drop_empty_extents(pool);
    });
  }
  pools_.drop_finished();
}

void Reclaimer::return_pools(PoolName name) {
  const auto is_named = [name](const Range* it) {
    return it->extent->pool != nullptr && it->extent->pool->name == name;
  };
  const auto any_named = [&](const RangeList& list) {
    for (const Range* const it : list) {
      if (is_named(it)) return true;
    }
    return false;
  };
  Slice endless(backend_, std::nullopt);
  const Fences::UntilDeviceWait holding_back(fences_);
  // The second round is for memory that had pending blocks in the first.
  for (int round = 0; round < 2 && !captures_.under_way(Gate::Look::kEverywhere); ++round) {
    bool any_released = false;
    {
      const MappingLock mapping(mapping_mutex_.lock_in_order());
      review_graphs();
      pending_.free_finished();
      for (auto& [id, pool] : pools_.released()) {
        if (pool.name != name) continue;
        any_released = true;
        drain(pool, Cause::kRequest);
      }
      note_drained(Cause::kRequest);
    }
    if (!any_released || !(any_named(heap_.draining()) || any_named(heap_.pending()))) break;
    schedule_.run_at_next_call();
    wait_for_all(fences_.epoch());
    return_with_device_wait({}, true, endless);
  }
  may_wait_ &= draining();
}

}  // namespace tally
