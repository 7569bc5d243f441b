#include "allocator/device/releases.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

constexpr Nanos kTimerPeriod = std::chrono::milliseconds(250);
constexpr Nanos kPeriodWhenPressed = std::chrono::milliseconds(20);
/// Less idle memory than this is not worth a fence for the timer's sake.
constexpr Bytes kWorthAFence = 32 * kMiB;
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

void Releases::trim() {
  const DeviceLock lock(memory_.driver.mutex);
  if (memory_.driver.forked() || memory_.headroom.is_in_debt(memory_.driver.backend.now()) ||
      streams_.captures.any_found()) {
    return;
  }
  const Bytes returned_before = memory_.journal.returned_in_all();
  memory_.headroom.promised = memory_.tally().cached();
  count_release(memory_.tally().cached());
  reclaimer_.return_all({}, Wait::kBounded, Cause::kSetting);
  add_to_report(returned_before);
  report();
  wake_timer();
}

bool Releases::is_busy(std::uint64_t& calls) const {
  const std::uint64_t now = memory_.tally().allocations + memory_.tally().frees;
  return std::exchange(calls, now) != now;
}

bool Releases::step_unattended() {
  DeviceDriver& driver = memory_.driver;
  if (streams_.captures.any_found() ||
      !attempt([&] { driver.backend.check_context(driver.device.index); }))
    return false;
  Fences::is_passive = memory_.tuning.timer == TimerUse::kPassive;
  const absl::Cleanup end = [] { Fences::is_passive = false; };
  step({.is_timer = true});
  reclaimer_.schedule.run_at_next_call();
  return true;
}

bool Releases::answer(Bytes wanted, Nanos patience) {
  DeviceDriver& driver = memory_.driver;
  const DeviceLock lock(driver.mutex);
  if (memory_.tuning.timer == TimerUse::kOff || !tenancy_.gives() || memory_.tally().reserved == 0)
    return false;
  const Bytes returned_before = memory_.journal.returned_in_all();
  const Nanos deadline = driver.backend.now() + patience;
  tenancy_.asked_for = wanted;
  const absl::Cleanup end = [this]() TALLY_NO_LOCK_ANALYSIS { tenancy_.asked_for = 0; };
  tenancy_.forget_walk();
  std::uint64_t calls = 0;
  is_busy(calls);
  for (bool may_have_more = true;;) {
    const std::optional<Bytes> free = tenancy_.look();
    if (free >= wanted) return true;
    if (!free || !may_have_more || driver.backend.now() >= deadline)
      return memory_.journal.returned_in_all() > returned_before;
    reclaimer_.schedule.run_at_next_call();
    driver.transact([&] { driver.backend.sleep(kPauseBetweenSlices); });
    may_have_more =
        (is_busy(calls) || step_unattended()) &&
        (reclaimer_.cache_is_leaving() || memory_.tally().cached() > tenancy_.gives_above());
  }
}

bool Releases::needs_timer() const {
  return is_unfinished() || (memory_.tally().reserved > 0 && tenancy_.watches());
}

// A job that is making calls runs its own maintenance, and the timer only prompts it.
std::optional<Nanos> Releases::run_timer_step() {
  DeviceDriver& driver = memory_.driver;
  const DeviceLock lock(driver.mutex);
  timer_awake_ &= memory_.tuning.timer != TimerUse::kOff && !driver.forked();
  if (!timer_awake_) return {};
  const Tally& tally = memory_.tally();
  if (streams_.captures.under_way()) return kTimerPeriod;
  // If the driver does not answer, the job's next maintenance wakes the timer again.
  if (tenancy_.watches() && !tenancy_.look()) {
    timer_awake_ = false;
    return {};
  }
  tenancy_.forget_walk();
  const Nanos period = tenancy_.is_pressed() ? kPeriodWhenPressed : kTimerPeriod;
  reclaimer_.schedule.run_at_next_call();
  if (is_busy(calls_at_timer_step_)) {
    idle_at_fence_ = 0;
    return period;
  }

  // Between reviews it changes nothing, so the figures of a job that makes no calls stand still.
  if (trigger_.review_due(driver.backend.now()) || is_unfinished() ||
      tally.cached() > tenancy_.gives_above()) {
    if (!step_unattended()) {
      timer_awake_ = streams_.captures.under_way();
      return timer_awake_ ? std::optional(kTimerPeriod) : std::nullopt;
    }
    if (reclaimer_.out_of_time()) return kPauseBetweenSlices;
  }
  timer_awake_ = trigger_.may_release_later(tally) || needs_timer();
  return timer_awake_ ? std::optional(period) : std::nullopt;
}

void Releases::wake_timer() {
  if (memory_.tuning.timer == TimerUse::kOff || std::exchange(timer_awake_, true)) return;
  // If there is no thread to be had, later maintenance tries again.
  if (!memory_.driver.transact([this] { return attempt(owner_.wake_timer); })) timer_awake_ = false;
}

void Releases::prepare_for_miss() {
  tenancy_.glance();
  if (tenancy_.watches()) wake_timer();
}

// A passive timer needs a fence after the job's last free, and no free says that it is the last.
// But only one that leaves more idle than those before it can leave much. Its stream is the default
// one, so the job is using that anyway.
void Releases::fence_at_low_water(Caller caller) {
  const Bytes idle = excess(memory_.tally().reserved, memory_.tally().on_device());
  if (memory_.tuning.timer != TimerUse::kPassive || caller.is_timer ||
      idle < std::max(idle_at_fence_ + kMiB, kWorthAFence))
    return;
  idle_at_fence_ = idle;
  if (caller.stream == &streams_.table.default_stream() && streams_.table.named() == 1)
    streams_.fences.fence(streams_.table.epoch(), 0);
}

void Releases::set_due_level() {
  const Tally& tally = memory_.tally();
  Bytes idle = std::min(cache_limit_.walk_above(), tenancy_.gives_above());
  if (memory_.tuning.timer == TimerUse::kPassive && streams_.table.named() == 1) {
    idle = std::min(idle, std::max(idle_at_fence_ + kMiB, kWorthAFence) - 1);
  }
  due_below_ = excess(tally.reserved + tally.paused + tally.overflowed, idle);
}

void Releases::follow_tuning() {
  const Tuning& tuning = memory_.tuning;
  trigger_.configure(tuning.threshold, tuning.policy);
  cache_limit_.configure(tuning.cache_limit);
  memory_.headroom.wanted = tuning.headroom;
  set_due_level();
  reclaimer_.schedule.run_at_next_call();
  if (memory_.driver.forked() || memory_.tally().reserved <= tuning.limit) return;
  const Keep keep{tuning.limit, true, tuning.limit_is_fraction ? Cause::kUnasked : Cause::kSetting};
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  attempt([&]() TALLY_BOTH_LOCKS { reclaimer_.start_return(keep); });
}

void Releases::note_growth(Bytes size, Nanos now) {
  trigger_.note_growth(size, now);
  cache_limit_.forget_walk();
  tenancy_.forget_walk();
  idle_at_fence_ = 0;
  set_due_level();
}

void Releases::run_maintenance(StreamState& caller, bool ends_capture) {
  // This keeps allocations off the hit path, so that they are refused.
  if (memory_.driver.forked()) return reclaimer_.schedule.run_at_next_call();
  const auto keep_caller = caller.hold();
  step({.stream = &caller, .ends_capture = ends_capture});
  memory_.journal.refresh_mirror();
  report();
  if (!timer_awake_ && (trigger_.owed() || needs_timer())) wake_timer();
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
    tenancy_.give_way(reserved_ahead_);
    fence_at_low_water(caller);
    streams_.fences.fence_periodically();
    reclaimer_.catch_up_if_needed(caller);
  });
  if (reclaimer_.any_leaving()) schedule.note_still_leaving();
  if (deferred_) schedule.run_at_next_call();
  if (trigger_.owed()) schedule.watch_clock(now);
  if (released) add_to_report(returned_before);
  set_due_level();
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
  set_due_level();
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
