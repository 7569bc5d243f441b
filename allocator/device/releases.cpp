#include "allocator/device/releases.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

constexpr Nanos kTimerPeriod = std::chrono::milliseconds(250);
constexpr Nanos kPauseBetweenSlices = std::chrono::milliseconds(1);

}  // namespace

bool Releases::release() {
  const DeviceLock lock(memory_.driver.mutex);
  memory_.journal.note_release_request();
  if (memory_.driver.forked()) return false;
  const Bytes returned_before = memory_.journal.returned_in_all();
  requested_ = true;
  if (defer_for_capture()) return false;
  release_all({}, Wait::kUntilDone, Cause::kRequest);
  add_to_report(returned_before);
  report();
  return true;
}

// A job that is making calls runs its own maintenance, and the timer only prompts it.
std::optional<Nanos> Releases::run_timer_step() {
  DeviceDriver& driver = memory_.driver;
  const DeviceLock lock(driver.mutex);
  timer_awake_ &= memory_.tuning.timer && !driver.forked();
  if (!timer_awake_) return {};
  reclaimer_.schedule.run_at_next_call();
  const std::uint64_t calls = memory_.tally().allocations + memory_.tally().frees;
  if (std::exchange(calls_at_timer_step_, calls) != calls) return kTimerPeriod;

  // Between reviews it changes nothing, so the figures of a job that makes no calls stand still.
  if (trigger_.review_due(driver.backend.now()) || is_unfinished()) {
    if (streams_.captures.any_found()) return kTimerPeriod;
    timer_awake_ = attempt([&] { driver.backend.check_context(driver.device.index); });
    if (!timer_awake_) return {};
    step({.is_timer = true});
    reclaimer_.schedule.run_at_next_call();
    if (reclaimer_.out_of_time()) return kPauseBetweenSlices;
  }
  timer_awake_ = trigger_.may_release_later(memory_.tally()) || is_unfinished();
  return timer_awake_ ? std::optional(kTimerPeriod) : std::nullopt;
}

void Releases::follow_tuning() {
  const Tuning& tuning = memory_.tuning;
  trigger_.configure(tuning.threshold, tuning.policy);
  cache_limit_.configure(tuning.cache_limit);
  reclaimer_.schedule.run_at_next_call();
  if (memory_.driver.forked() || memory_.tally().reserved <= tuning.limit) return;
  const Keep keep{tuning.limit, true, tuning.limit_is_fraction ? Cause::kUnasked : Cause::kSetting};
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  attempt([&]() TALLY_BOTH_LOCKS { reclaimer_.start_return(keep); });
}

void Releases::note_growth(Bytes size, Nanos now) {
  trigger_.note_growth(size, now);
  cache_limit_.forget_walk();
}

void Releases::run_maintenance(StreamState& caller, bool ends_capture) {
  // This keeps allocations off the hit path, so that they are refused.
  if (memory_.driver.forked()) return reclaimer_.schedule.run_at_next_call();
  const auto keep_caller = caller.hold();
  step({.stream = &caller, .ends_capture = ends_capture});
  memory_.journal.refresh_mirror();
  report();
  if (!memory_.tuning.timer || timer_awake_ || !(trigger_.owed() || is_unfinished())) return;
  timer_awake_ = true;
  // If there is no thread to be had, later maintenance tries again.
  if (!memory_.driver.transact([this] { return attempt(owner_.wake_timer); })) timer_awake_ = false;
}

void Releases::step(Caller caller) {
  MaintenanceSchedule& schedule = reclaimer_.schedule;
  schedule.restart();
  const Nanos now = memory_.driver.backend.now();
  const Bytes returned_before = memory_.journal.returned_in_all();
  bool released = false;
  attempt([&]() TALLY_REQUIRES(device_lock) {
    release_if_due(now, caller, released);
    keep_to_cache_limit();
    streams_.fences.fence_periodically();
    reclaimer_.catch_up_if_needed(caller);
  });
  if (reclaimer_.any_leaving()) schedule.note_still_leaving();
  if (deferred_) schedule.run_at_next_call();
  if (trigger_.owed()) schedule.watch_clock(now);
  if (released) add_to_report(returned_before);
}

void Releases::release_if_due(Nanos now, Caller caller, bool& released) {
  const Tally& tally = memory_.tally();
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
  Bytes marked = 0;
  if (keep && tally.reserved > *keep) {
    if (defer_for_capture()) return;
    if (!memory_.driver.mapping.try_lock()) {
      deferred_ = true;
      return;
    }
    const MappingLock mapping(memory_.driver.mapping, std::adopt_lock);
    deferred_ = false;
    marked = reclaimer_.start_return({*keep});
  }
  deferred_ = false;
  released = marked > 0;
  if (released) {
    count_release(marked);
  } else if (at_threshold) {
    memory_.journal.count_skipped_release();
    trigger_.note_skip(tally);
  }
}

void Releases::keep_to_cache_limit() {
  const Tally& tally = memory_.tally();
  if (!cache_limit_.exceeded(tally) || reclaimer_.staying() <= cache_limit_.keep(tally)) return;
  if (!memory_.driver.mapping.try_lock()) return;
  const MappingLock mapping(memory_.driver.mapping, std::adopt_lock);
  if (streams_.captures.any_found()) return;
  reclaimer_.start_return({cache_limit_.keep(tally), true, Cause::kSetting});
  cache_limit_.note_walk(tally, reclaimer_.staying());
}

// It is counted before the device is first unlocked, so that no other thread finds it due too.
void Releases::release_all(Caller caller, Wait wait, Cause cause) {
  requested_ = deferred_ = false;
  reserved_ahead_ = 0;
  count_release(memory_.tally().cached());
  reclaimer_.return_all(caller, wait, cause);
}

void Releases::keep_reserve(Bytes size) {
  reserved_ahead_ = std::max(reserved_ahead_, memory_.tally().on_device() + size);
  reclaimer_.set_keep(memory_.tuning.limit);
  cache_limit_.forget_walk();
}

bool Releases::defer_for_capture() {
  if (!streams_.captures.any_found()) return false;
  if (!std::exchange(deferred_, true)) memory_.journal.count_deferred_release();
  reclaimer_.schedule.run_at_next_call();
  return true;
}

void Releases::count_release(Bytes size) {
  trigger_.note_release(size, memory_.driver.backend.now());
  memory_.journal.count_release(size);
}

// Two threads' releases can overlap, and no byte must be reported twice.
void Releases::add_to_report(Bytes returned_before) {
  const Bytes from = std::max(returned_before, reported_up_to_);
  reported_up_to_ = memory_.journal.returned_in_all();
  unreported_ = unreported_.value_or(0) + reported_up_to_ - from;
}

void Releases::report() {
  if (!unreported_) return;
  const Release release{memory_.driver.device, *std::exchange(unreported_, {}),
                        memory_.tally().reserved};
  memory_.driver.transact([&] { attempt([&] { owner_.on_release(release); }); });
}

void Releases::after_fork() {
  timer_awake_ = false;
  // The parent will write to its idle pages again, and the child would then keep a copy of each.
  attempt([this]() TALLY_REQUIRES(device_lock) {
    if (!memory_.driver.forked()) reclaimer_.return_all({}, Wait::kNever, Cause::kUnasked);
  });
  reclaimer_.schedule.run_at_next_call();
}

}  // namespace tally
