#include "allocator/reclaim/releases.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {

Releases::Releases(Device device, Backend& backend, MappingMutex& mapping_mutex, Journal& journal,
                   Captures& captures, Fences& fences, Reclaimer& reclaimer,
                   MaintenanceSchedule& schedule)
    : device_(device),
      backend_(backend),
      mapping_mutex_(mapping_mutex),
      journal_(journal),
      captures_(captures),
      fences_(fences),
      reclaimer_(reclaimer),
      schedule_(schedule) {}

void Releases::configure(Bytes threshold, ReleasePolicy policy, Bytes cache_limit) {
  trigger_.configure(threshold, policy);
  cache_limit_.configure(cache_limit);
  schedule_.run_at_next_call();
}

void Releases::note_growth(Bytes size, Nanos now) {
  trigger_.note_growth(size, now);
  cache_limit_.forget_walk();
}

std::optional<Release> Releases::step(Nanos now, Caller caller) {
  schedule_.restart();
  const Bytes returned_before = journal_.returned_in_all();
  bool released = false;
  attempt([&]() TALLY_REQUIRES(device_lock) {
    release_if_due(now, caller, released);
    keep_to_cache_limit();
    fences_.fence_periodically();
    reclaimer_.catch_up_if_needed(caller);
  });
  if (reclaimer_.draining()) schedule_.note_still_draining();
  if (deferred_) schedule_.run_at_next_call();
  if (trigger_.owed()) schedule_.watch_clock(now);
  return released ? std::optional(report(returned_before)) : std::nullopt;
}

void Releases::release_if_due(Nanos now, Caller caller, bool& released) {
  const Tally& tally = journal_.tally();
  const bool strict = trigger_.policy() == ReleasePolicy::kStrict;
  const bool at_threshold = trigger_.threshold_reached(tally);
  if (requested_ || (strict && at_threshold)) {
    released = !defer_for_capture();
    if (released) {
      release_all(caller, strict ? Wait::kBounded : Wait::kNever,
                  strict || caller.ends_capture ? Cause::kSetting : Cause::kUnasked);
    }
    return;
  }
  if (!at_threshold && !deferred_ && !trigger_.review_due(now)) return;

  std::optional<Bytes> keep = strict ? std::nullopt : trigger_.decide(tally, now);
  if (keep) keep = std::max(*keep, reserved_ahead_);
  Bytes drained = 0;
  if (keep && tally.reserved > *keep) {
    if (defer_for_capture()) return;
    if (!mapping_mutex_.try_lock()) {
      deferred_ = true;
      return;
    }
    const MappingLock mapping(mapping_mutex_, std::adopt_lock);
    deferred_ = false;
    drained = reclaimer_.sweep({*keep});
  }
  deferred_ = false;
  released = drained > 0;
  if (released) {
    count_release(drained);
  } else if (at_threshold) {
    journal_.count_skipped_release();
    trigger_.note_skip(tally);
  }
}

void Releases::keep_to_cache_limit() {
  const Tally& tally = journal_.tally();
  if (!cache_limit_.exceeded(tally) || reclaimer_.staying() <= cache_limit_.keep(tally)) return;
  if (!mapping_mutex_.try_lock()) return;
  const MappingLock mapping(mapping_mutex_, std::adopt_lock);
  if (captures_.under_way(Gate::Look::kEverywhere)) return;
  reclaimer_.sweep({cache_limit_.keep(tally), true, Cause::kSetting});
  cache_limit_.note_walk(tally, reclaimer_.staying());
}

std::optional<Release> Releases::release_on_request() {
  const Bytes returned_before = journal_.returned_in_all();
  requested_ = true;
  if (defer_for_capture()) return {};
  release_all({}, Wait::kUntilDone, Cause::kRequest);
  return report(returned_before);
}

// It is counted before the device is first unlocked, so that no other thread finds it due too.
void Releases::release_all(Caller caller, Wait wait, Cause cause) {
  requested_ = deferred_ = false;
  reserved_ahead_ = 0;
  count_release(journal_.tally().cached());
  reclaimer_.return_all(caller, wait, cause);
}

void Releases::shrink_to(Bytes limit, Cause cause) {
  if (journal_.tally().reserved <= limit) return;
  const MappingLock mapping(mapping_mutex_.lock_in_order());
  attempt(
      [&]() TALLY_REQUIRES(device_lock, mapping_lock) { reclaimer_.sweep({limit, true, cause}); });
}

void Releases::keep_reserve(Bytes size, Bytes limit) {
  reserved_ahead_ = std::max(reserved_ahead_, journal_.tally().on_device() + size);
  reclaimer_.set_keep(limit);
  cache_limit_.forget_walk();
}

bool Releases::defer_for_capture() {
  if (!captures_.under_way(Gate::Look::kEverywhere)) return false;
  if (!std::exchange(deferred_, true)) journal_.count_deferred_release();
  schedule_.run_at_next_call();
  return true;
}

void Releases::count_release(Bytes size) {
  trigger_.note_release(size, backend_.now());
  journal_.count_release(size);
}

// Two threads' releases can overlap, and no byte must be reported twice.
Release Releases::report(Bytes returned_before) {
  const Bytes from = std::max(returned_before, reported_up_to_);
  reported_up_to_ = journal_.returned_in_all();
  return {device_, reported_up_to_ - from, journal_.tally().reserved};
}

}  // namespace tally
