#include "allocator/upkeep.h"

#include <algorithm>
#include <utility>

namespace tally {
namespace {

using namespace std::chrono_literals;

constexpr int kCallsBetweenChores = 64;

/// A fence costs a microsecond or so for each stream, so this keeps it under 0.1% of the time.
constexpr Nanos kAgeingPerStream = 2ms;

/// The work that a release waits for may itself be waiting for the caller, as half of a collective
/// does, so the wait has to end.
constexpr Nanos kPatience = 500ms;

Epoch newest_in(const RangeList& list) {
  Epoch newest = 0;
  for (const Range* const range : list) newest = std::max(newest, range->epoch);
  return newest;
}

}  // namespace

bool Upkeep::attend(Lock& lock, Timeline& caller) {
  countdown_ = kCallsBetweenChores;
  bool released = false;
  attempt([&] {
    release_if_due(lock, caller, released);
    keep_to_cache_limit();
    age_frees();
    if (!has_chores()) return;
    if (const Lock mapping{store_.mapping_mutex, std::try_to_lock}) catch_up(lock);
    free_segments(lock, &caller, false);
  });
  // Draining memory is looked after at each call at first, and less often if the device stays busy.
  if (sweep_ || !store_.heap.draining().empty()) {
    calls_since_sweep_ = std::min(calls_since_sweep_ + 1, 16 * kCallsBetweenChores);
    countdown_ = std::min<std::int64_t>(countdown_, calls_since_sweep_ / 16);
  }
  if (deferred_) attend_soon();
  return released;
}

// Were fences recorded only at a miss, memory would look newly freed however long it had lain idle,
// and another stream would buy more instead of taking it. Streams that we know nothing of may be
// blocking ones, which an event on the default stream would hold up.
void Upkeep::age_frees() {
  StreamClock& clock = store_.clock;
  const std::size_t streams = clock.timelines().size();
  if (streams < 2) return;
  const Nanos now = store_.backend.now();
  if (now - aged_at_ < kAgeingPerStream * streams) return;
  aged_at_ = now;
  if (std::ranges::all_of(clock.timelines(), &Timeline::durable) && clock.fence(clock.epoch())) {
    clock.poll();
  }
}

bool Upkeep::has_chores() const {
  const Heap& heap = store_.heap;
  return sweep_ || !heap.draining().empty() || !heap.stale().empty() || !heap.pending().empty() ||
         store_.clock.timelines().size() > most_streams_;
}

void Upkeep::release_if_due(Lock& lock, Timeline& caller, bool& released) {
  ReleaseTrigger& trigger = store_.trigger;
  const bool strict = trigger.policy() == ReleasePolicy::kStrict;
  const bool crossed = trigger.crossed(store_.tally);
  if (requested_ || (strict && crossed)) {
    released = !put_off_by_capture();
    if (released) release_all(lock, &caller, strict ? Wait::kBounded : Wait::kNever);
    return;
  }
  if (!crossed && !deferred_ && !trigger.owed()) return;
  const Nanos now = store_.backend.now();
  if (!crossed && !deferred_ && !trigger.review_due(now)) return;

  std::optional<Bytes> keep = strict ? std::nullopt : trigger.decide(store_.tally, now);
  if (keep) keep = std::max(*keep, store_.floor);
  Bytes drained = 0;
  if (keep && store_.tally.reserved > *keep) {
    if (put_off_by_capture()) return;
    const Lock mapping(store_.mapping_mutex, std::try_to_lock);
    deferred_ = !mapping;
    if (deferred_) return;
    drained = sweep({*keep});
  }
  deferred_ = false;
  released = drained > 0;
  if (released) {
    count_release(drained);
  } else {
    trigger.skip(store_.tally);
  }
}

void Upkeep::keep_to_cache_limit() {
  CacheLimit& limit = store_.cache_limit;
  const Tally& tally = store_.tally;
  if (!limit.exceeded(tally) || staying() <= limit.keep(tally)) return;
  const Lock mapping(store_.mapping_mutex, std::try_to_lock);
  if (!mapping || store_.clock.capture_found()) return;
  sweep({limit.keep(tally), true});
  limit.note_look(tally, staying());
}

bool Upkeep::put_off_by_capture(bool capture_elsewhere) {
  if (!capture_elsewhere && !store_.clock.capture_found()) return false;
  if (!std::exchange(deferred_, true)) ++store_.tally.releases_deferred;
  attend_soon();
  return true;
}

void Upkeep::count_release(Bytes size) {
  store_.trigger.count_release(store_.tally, size, store_.backend.now());
  store_.journal.note(Journal::Kind::kRelease, size);
}

bool Upkeep::release(Lock& lock, bool capture_elsewhere) {
  requested_ = true;
  if (put_off_by_capture(capture_elsewhere)) return false;
  release_all(lock, nullptr, Wait::kUntilDone);
  return true;
}

// Counted before the lock is first let go of, so that no other thread sees the same crossing.
void Upkeep::release_all(Lock& lock, Timeline* caller, Wait wait) {
  requested_ = deferred_ = false;
  store_.floor = 0;
  count_release(store_.tally.cached());
  return_all(lock, caller, wait);
}

void Upkeep::flush(Lock& lock) {
  return_all(lock, nullptr, Wait::kUntilDone);
  while (segments_.leaving() > 0) {
    const Unlocked waiting(lock);
    store_.backend.pause(100us);
  }
}

void Upkeep::return_all(Lock& lock, Timeline* caller, Wait wait) {
  StreamClock& clock = store_.clock;
  if (wait != Wait::kNever) ++store_.census.waits;
  if (wait == Wait::kUntilDone) clock.wait_for_destroyed(lock);
  shrink(lock, 0);
  // The second round is for blocks that were pending in the first, if their memory has a later
  // epoch.
  for (int round = 0; round < 2 && sweep_; ++round) {
    const Epoch epoch = sweep_->epoch;
    if (wait == Wait::kUntilDone) {
      clock.fence(epoch);
      clock.wait(lock, epoch);
    } else if (wait == Wait::kBounded && round == 0 && clock.fence(epoch)) {
      clock.wait_at_most(lock, epoch, kPatience);
    }
    {
      const Lock mapping = store_.lock_mapping(lock);
      catch_up(lock);
    }
    free_segments(lock, caller, wait != Wait::kNever && clock.safe() >= epoch);
  }
  {
    const Lock mapping = store_.lock_mapping(lock);
    pager_.reap(lock);
    pager_.drop_empty_regions(lock);
  }
  drop_dead_pools(lock);
}

void Upkeep::trim(Lock& lock, Timeline& caller) {
  StreamClock& clock = store_.clock;
  if (clock.capture_found()) return;
  segments_.drain(kUnlimited);
  if (store_.heap.draining().empty()) return;
  attend_soon();
  const Epoch epoch = newest_in(store_.heap.draining());
  attempt([&] {
    if (clock.fence(epoch)) clock.wait_at_most(lock, epoch, kPatience);
    free_segments(lock, &caller, clock.safe() >= epoch);
  });
}

void Upkeep::shrink(Lock& lock, Bytes keep) {
  const Lock mapping = store_.lock_mapping(lock);
  sweep({keep, true});
}

void Upkeep::keep_reserve(Bytes size) {
  store_.floor = std::max(store_.floor, store_.tally.allocated + size);
  if (sweep_) sweep_->keep = {store_.limit, true};
  store_.cache_limit.rearm();
}

Bytes Upkeep::staying() const {
  Bytes bytes = store_.tally.reserved;
  for (const Range* const range : store_.heap.draining()) bytes = excess(bytes, range->size);
  return bytes;
}

Bytes Upkeep::drain(Keep keep) {
  const Bytes surplus = excess(staying(), keep.bytes);
  const Bytes drained = segments_.drain(surplus, keep.is_limit);
  return drained + pager_.drain(excess(surplus, drained), keep.is_limit);
}

Bytes Upkeep::sweep(Keep keep) {
  const Heap& heap = store_.heap;
  pending_.settle();
  const Bytes drained = drain(keep);
  if (heap.draining().empty() && heap.stale().empty() && heap.pending().empty()) return 0;
  sweep_ = {store_.clock.epoch(), sweep_ && sweep_->keep.bytes < keep.bytes ? sweep_->keep : keep,
            !heap.pending().empty()};
  calls_since_sweep_ = 0;
  attend_soon();
  store_.clock.fence(sweep_->epoch);
  return drained;
}

void Upkeep::catch_up(Lock& lock, Epoch epoch) {
  StreamClock& clock = store_.clock;
  const bool crowded = clock.timelines().size() > most_streams_;
  epoch = std::max({epoch, newest_in(store_.heap.stale()), newest_in(store_.heap.draining()),
                    sweep_ ? sweep_->epoch : 0, crowded ? clock.epoch() : 0});
  if (epoch > clock.safe()) clock.fence(epoch);
  attempt([&] { clock.mark_destroyed(); });
  attempt([&] { clock.poll(); });
  if (const Epoch unfenced = pending_.settle()) {
    clock.fence(unfenced);
    pending_.settle();
  }
  if (crowded) forget_idle_streams();
  // Unmapping would do a capture no harm, but a release is promised to keep out of one.
  if (clock.capture_seen()) return;
  if (sweep_ && sweep_->epoch <= clock.safe()) {
    const Sweep ended = *std::exchange(sweep_, std::nullopt);
    if (ended.again && drain(ended.keep) > 0) {
      sweep_ = {newest_in(store_.heap.draining()), ended.keep, false};
    }
  }
  pager_.reap(lock);
}

// Freeing a segment waits for the whole device, so it is done when that has just been waited for
// anyway, or has nothing to do.
void Upkeep::free_segments(Lock& lock, Timeline* caller, bool fenced) {
  StreamClock& clock = store_.clock;
  if (!segments_.any_ready() || !(fenced ? !clock.capture_found() : clock.all_idle(caller))) return;
  segments_.free_drained(lock);
  drop_dead_pools(lock);
}

void Upkeep::retire_pools(Lock& lock) {
  // What a failure leaves goes back at the next release.
  Bytes drained = 0;
  attempt([&] { drained = segments_.drain(0); });
  if (drained > 0) {
    calls_since_sweep_ = 0;
    attend_soon();
  }
  drop_dead_pools(lock);
}

void Upkeep::return_pools(Lock& lock) {
  StreamClock& clock = store_.clock;
  const auto dead = [](const auto& entry) { return entry.second.references == 0; };
  // The second round is for segments that had pending blocks in the first.
  for (int round = 0; round < 2; ++round) {
    if (std::ranges::none_of(store_.pools, dead) || clock.capture_found()) break;
    clock.wait_for_destroyed(lock);
    clock.wait_for_present(lock);
    pending_.settle();
    free_segments(lock, nullptr, true);
    if (segments_.drain(0) == 0) break;
    attend_soon();
  }
}

void Upkeep::drop_dead_pools(Lock& lock) {
  Pools& pools = store_.pools;
  Pools dead;
  for (auto next = pools.begin(); next != pools.end();) {
    const auto entry = next++;
    const Pool& pool = entry->second;
    if (pool.references > 0 || pool.regions > 0) continue;
    for (const auto& [stream, lanes] : pool.lanes) --stream->users;
    dead.insert(pools.extract(entry));
    if (std::ranges::none_of(pools, [&](const auto& it) { return it.second.name == pool.name; })) {
      store_.journal.last_pool_dropped(pool.name);
    }
  }
  if (dead.empty()) return;
  const Unlocked destroying(lock);
  dead.clear();
}

// A program may make a stream for each request, and nobody tells us when one is destroyed.
void Upkeep::forget_idle_streams() {
  StreamClock& clock = store_.clock;
  Heap& heap = store_.heap;
  Timeline& home = clock.home();
  const Epoch safe = clock.safe(&home);
  auto& streams = clock.timelines();
  for (auto stream = std::next(streams.begin()); stream != streams.end();) {
    const auto candidate = stream++;
    if (candidate->durable || candidate->users > 0 || !candidate->markers.empty() ||
        candidate->debt != kNoEpoch || candidate->capturing) {
      continue;
    }
    bool emptied = true;
    for (Lane& lane : candidate->lanes) {
      lane.index.for_each(0, [&](Range* range) {
        emptied &= range->epoch <= safe;
        if (range->epoch > safe) return;
        heap.unlist(range);
        heap.give(range, home.lanes[lane.band], range->epoch);
      });
    }
    if (!emptied) continue;
    for (Range* const range : heap.draining()) {
      if (range->lane != nullptr && range->lane->stream == &*candidate) range->lane = nullptr;
    }
    clock.forget(candidate);
  }
  most_streams_ = streams.size() + streams.size() / 2 + 16;
}

}  // namespace tally
