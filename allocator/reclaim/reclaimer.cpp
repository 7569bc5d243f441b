#include "allocator/reclaim/reclaimer.h"

#include <algorithm>
#include <utility>

#include "allocator/memory/idle_pages.h"
#include "allocator/memory/segments.h"
#include "base/attempt.h"

namespace tally {
namespace {

using namespace std::chrono_literals;
using enum RangeState;

/// For Wait::kBounded. The work that a release waits for may itself be waiting for the caller, as
/// one half of a collective does, so the wait has to end.
constexpr Nanos kLongestWait = 500ms;

// One call may run maintenance and then miss twice. Together these stay under 5 ms.
constexpr Nanos kSliceInMaintenance = 3ms;
constexpr Nanos kSliceInMiss = 300us;

bool none_is(const Heap& heap, auto... states) {
  return (heap.all(states).empty() && ...);
}

}  // namespace

Bytes Reclaimer::staying() const {
  Bytes bytes = memory_.tally().reserved;
  for (const Range* const range : memory_.heap.all(kLeaving)) bytes = excess(bytes, range->size);
  return bytes;
}

bool Reclaimer::any_leaving() const {
  return started_ || !none_is(memory_.heap, kLeaving) || memory_.heap.has_stale_host_pages();
}

bool Reclaimer::cache_is_leaving() const {
  for (const Range* const range : memory_.heap.all(kLeaving)) {
    if (range->extent->pool == nullptr) return true;
  }
  return started_ || memory_.heap.has_stale_host_pages();
}

Slice Reclaimer::slice(Nanos length) const {
  return urgent_ ? Slice() : Slice(memory_.driver.backend, length);
}

void Reclaimer::note_end_of(const Slice& slice) {
  out_of_time_ = slice.used_up();
  if (out_of_time_) schedule.note_new_leaving();
  urgent_ &= cache_is_leaving();
  may_wait_ &= any_leaving();
}

Bytes Reclaimer::mark(Pool& pool, Cause cause) {
  if (!may_wait(cause) && (pool.may_be_replaying() || streams_.table.has_strangers())) return 0;
  // Each free in a released pool comes here, so gaps that are too small to go are not visited.
  std::vector<Range*> ranges;
  pool.for_each_free(kSegmentUnit / 2, [&](Range* it) {
    if (it->extent->paged || (may_wait(cause) && it->is_whole_extent())) ranges.push_back(it);
  });
  Bytes marked = 0;
  for (Range* const range : ranges) {
    const bool paged = range->extent->paged;
    const Span whole = paged ? memory_.table.whole_pages_in(range->span()) : range->span();
    if (whole.size() == 0 || spares(spared_by(cause), range->span())) continue;
    Range* const leaving = memory_.heap.cut(range, whole.from, whole.to);
    // A graph may have been replayed long after the pool's last free.
    leaving->epoch = streams_.table.epoch();
    memory_.heap.list(leaving, kLeaving);
    marked += paged ? whole.size() : leaving->extent->size;
  }
  return marked;
}

void Reclaimer::note_marked(Cause cause) {
  may_wait_ |= may_wait(cause);
  if (cause != Cause::kRequest) return;
  for (const Range* const it : memory_.heap.all(kLeaving)) streams_.graphs.give_up(it->span());
}

Bytes Reclaimer::mark(Keep keep) {
  const Cause cause = keep.cause;
  if (!may_wait(cause) && streams_.table.has_strangers()) return 0;
  may_wait_ |= may_wait(cause);
  streams_.review_graphs(memory_.heap);
  memory_.pools.release_graph_pools(cause == Cause::kRequest && !streams_.captures.under_way());
  Bytes marked = 0;
  for (auto& [id, pool] : memory_.pools.released) marked += mark(pool, cause);
  if (cause == Cause::kRequest && !streams_.table.steps_aside) {
    for (auto& [id, pool] : memory_.pools.in_use) marked += pool.is_plain() ? mark(pool, cause) : 0;
  }
  Quota quota{excess(staying(), keep.bytes), keep.is_limit, spared_by(cause)};
  const Bytes in_segments = may_wait(cause) ? mark_idle_segments(memory_.heap, quota) : 0;
  quota.wanted = excess(quota.wanted, in_segments);
  marked += in_segments + mark_idle_pages(memory_, streams_, quota);
  note_marked(cause);
  return marked;
}

Bytes Reclaimer::start_return(Keep keep) {
  streams_.pending.free_finished();
  const Bytes marked = mark(keep);
  if (none_is(memory_.heap, kLeaving, kStale, kPending)) return 0;
  if (marked == 0 && !may_wait(keep.cause) && streams_.table.has_strangers()) return 0;
  if (started_ && started_->keep.bytes < keep.bytes) keep = started_->keep;
  // What becomes idle after a request has returned is no part of it.
  keep.cause = std::min(keep.cause, Cause::kSetting);
  started_ = {streams_.table.epoch(), keep, !none_is(memory_.heap, kPending)};
  urgent_ |= keep.is_limit;
  schedule.note_new_leaving();
  streams_.fences.fence(started_->epoch);
  return marked;
}

void Reclaimer::catch_up(Epoch epoch, Bytes at_stake) {
  Slice time = slice(kSliceInMiss);
  catch_up(epoch, at_stake, time);
  note_end_of(time);
}

void Reclaimer::catch_up(Epoch epoch, Bytes at_stake, Slice& slice) {
  streams_.review_graphs(memory_.heap);
  const bool too_many_streams = streams_.too_many();
  epoch = std::max({epoch, memory_.heap.last_leaving(), started_ ? started_->epoch : 0,
                    too_many_streams ? streams_.table.epoch() : 0});
  if (epoch > streams_.fences.passed_by_known()) streams_.fences.fence(epoch, at_stake);
  attempt([this]() TALLY_REQUIRES(device_lock) { streams_.fences.poll(); });
  if (const Epoch to_fence = streams_.pending.free_finished()) {
    streams_.fences.fence(to_fence, 0);
    attempt([this]() TALLY_REQUIRES(device_lock) { streams_.fences.poll(); });
    streams_.pending.free_finished();
  }
  if (too_many_streams) streams_.forget_idle(memory_.heap);
  // Unmapping would do a capture no harm, but users are promised that no release runs during one.
  if (streams_.captures.under_way()) return;
  if (started_ && started_->epoch <= streams_.fences.passed_by_known()) {
    const Started ended = *std::exchange(started_, std::nullopt);
    if (ended.again && mark(ended.keep) > 0) {
      started_ = {memory_.heap.last_leaving(), ended.keep, false};
    }
  }
  return_pages(memory_, clearance(false), slice);
}

void Reclaimer::catch_up_if_needed(Caller caller) {
  const bool waiting = !none_is(memory_.heap, kStale, kPending);
  if (!any_leaving() && !streams_.too_many() &&
      !(waiting && (out_of_time_ || streams_.fences.take_turn_to_poll()))) {
    out_of_time_ = false;
    return;
  }
  Slice time = slice(kSliceInMaintenance);
  if (memory_.driver.mapping.try_lock()) {
    const MappingLock mapping(memory_.driver.mapping, std::adopt_lock);
    catch_up(0, 0, time);
  }
  return_with_device_wait(caller, false, time);
  note_end_of(time);
}

// A wait for the whole device, which freeing a segment includes, is made only if the known streams
// have just been waited for anyway, or are idle.
void Reclaimer::return_with_device_wait(Caller caller, bool just_waited, Slice& slice) {
  Fences& fences = streams_.fences;
  const Clearance by_known{fences.passed_by_known(), fences.waited_for(), !caller.is_timer};
  const Epoch safe = fences.safe();
  bool segments = false;
  bool pool_pages = false;
  bool needs_wait = false;
  for (const Range* const range : memory_.heap.all(kLeaving)) {
    if (!by_known.streams_allow(*range)) continue;
    segments |= !range->extent->paged;
    pool_pages |= range->extent->paged && range->extent->pool != nullptr;
    needs_wait |= (streams_.table.has_strangers() && range->epoch > safe) ||
                  by_known.may_have_replays(*range);
  }

  if (may_wait_ && (segments || needs_wait) && (just_waited || fences.all_idle(caller.stream))) {
    if (needs_wait) pool_pages |= fences.wait_for_device();
    if (const auto pass = segments ? streams_.captures.to_wait() : std::nullopt) {
      ++freeing_threads_;
      const absl::Cleanup done = [this] {
        if (--freeing_threads_ == 0) freeing_threads_.notify_all();
      };
      return_segments(memory_, *pass, clearance(!caller.is_timer), slice);
    }
  }
  if (pool_pages) unmap_pools(slice);
  if (!caller.is_timer) memory_.pools.drop_finished();
}

void Reclaimer::unmap_pools(Slice& slice) {
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  if (streams_.captures.under_way()) return;
  return_pages(memory_, clearance(true), slice);
  std::vector<const Pool*> pools;
  pools.reserve(memory_.pools.released.size());
  for (const auto& [id, pool] : memory_.pools.released) pools.push_back(&pool);
  drop_empty_extents(memory_, pools);
}

// The driver's own wait is not promised to cover anything, so the known streams are fenced as well.
void Reclaimer::wait_for_all(Epoch epoch) {
  streams_.fences.fence(epoch);
  if (epoch > streams_.fences.waited_for()) streams_.fences.wait_for_device();
  streams_.fences.wait(epoch);
}

void Reclaimer::return_all(Caller caller, Wait wait, Cause cause) {
  if (wait != Wait::kNever) memory_.journal.count_wait_for_all_streams();
  if (wait == Wait::kUntilDone) streams_.fences.wait_for_destroyed();
  const auto holding_back = streams_.fences.insist_on_device_wait(wait == Wait::kUntilDone);
  // The second round is for blocks that were pending in the first.
  for (int round = 0; round < 2; ++round) {
    bool had_pending = false;
    if (round == 0 || wait == Wait::kUntilDone) {
      const MappingLock mapping(memory_.driver.mapping.lock_in_order());
      start_return({0, true, cause});
      had_pending = !none_is(memory_.heap, kPending);
    }
    if (!started_) break;
    const Epoch epoch = started_->epoch;
    if (wait == Wait::kUntilDone) {
      started_->again = false;
      wait_for_all(epoch);
    } else if (wait == Wait::kBounded && round == 0 && streams_.fences.fence(epoch)) {
      streams_.fences.wait_at_most(epoch, kLongestWait);
    }
    return_finished(caller, wait != Wait::kNever ? epoch : kNoEpoch);
    if (wait == Wait::kUntilDone && !had_pending) break;
  }
  Slice endless;
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    return_pages(memory_, clearance(false), endless);
    drop_empty_extents(memory_);
  }
  note_end_of(endless);
  if (!caller.is_timer) memory_.pools.drop_finished();
}

void Reclaimer::flush(Cause cause) {
  return_all({}, Wait::kUntilDone, cause);
  while (const int count = freeing_threads_) {
    memory_.driver.transact([&] { freeing_threads_.wait(count); });
  }
}

void Reclaimer::return_finished(Caller caller, Epoch waited_for) {
  Slice endless;
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    catch_up(0, kUnlimited, endless);
  }
  return_with_device_wait(caller, streams_.fences.passed_by_known() >= waited_for, endless);
}

void Reclaimer::finish_returns() {
  streams_.fences.wait_for_destroyed();
  wait_for_all(streams_.table.epoch());
  return_finished({}, 0);
}

void Reclaimer::trim(StreamState& caller) {
  if (streams_.captures.any_found()) return;
  mark_idle_segments(memory_.heap, {kUnlimited, false, &streams_.graphs});
  if (none_is(memory_.heap, kLeaving)) return;
  note_marked(Cause::kSetting);
  schedule.run_at_next_call();
  const Epoch epoch = memory_.heap.last_leaving();
  attempt([&]() TALLY_REQUIRES(device_lock) {
    if (streams_.fences.fence(epoch)) streams_.fences.wait_at_most(epoch, kLongestWait);
    Slice endless;
    return_with_device_wait({&caller}, streams_.fences.passed_by_known() >= epoch, endless);
  });
}

void Reclaimer::start_return(Pool& pool) {
  if (pool.extents > 0) {
    const auto keep_pool = memory_.pools.hold(&pool);
    // What this leaves goes back at a later release.
    attempt([&]() TALLY_REQUIRES(device_lock) {
      const MappingLock mapping(memory_.driver.mapping.lock_in_order());
      streams_.review_graphs(memory_.heap);
      if (mark(pool, Cause::kUnasked) > 0) {
        note_marked(Cause::kUnasked);
        schedule.note_new_leaving();
      }
      if (!streams_.captures.under_way())
        drop_empty_extents(memory_, std::array<const Pool*, 1>{&pool});
    });
  }
  memory_.pools.drop_finished();
}

void Reclaimer::return_pools(PoolName name) {
  const auto any_named = [&](RangeState state) TALLY_REQUIRES(device_lock) {
    for (const Range* const it : memory_.heap.all(state)) {
      if (it->extent->pool != nullptr && it->extent->pool->name == name) return true;
    }
    return false;
  };
  Slice endless;
  const auto holding_back = streams_.fences.insist_on_device_wait();
  // The second round is for memory that had pending blocks in the first.
  for (int round = 0; round < 2 && !streams_.captures.any_found(); ++round) {
    bool any_released = false;
    {
      const MappingLock mapping(memory_.driver.mapping.lock_in_order());
      streams_.review_graphs(memory_.heap);
      streams_.pending.free_finished();
      for (auto& [id, pool] : memory_.pools.released) {
        if (pool.name != name) continue;
        any_released = true;
        mark(pool, Cause::kRequest);
      }
      note_marked(Cause::kRequest);
    }
    if (!any_released || !(any_named(kLeaving) || any_named(kPending))) break;
    schedule.run_at_next_call();
    wait_for_all(streams_.table.epoch());
    return_with_device_wait({}, true, endless);
  }
  may_wait_ &= any_leaving();
}

}  // namespace tally
