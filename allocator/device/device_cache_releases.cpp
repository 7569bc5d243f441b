// What drives a DeviceCache's releases: the program's calls, its requests, and the timer.
#include <utility>

#include "allocator/device/device_cache.h"
#include "base/attempt.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kTimerPeriod = 250ms;
constexpr Nanos kPauseBetweenSlices = 1ms;

std::optional<Release> combined(const std::optional<Release>& earlier,
                                std::optional<Release> later) {
  if (earlier && later) later->returned += earlier->returned;
  return later ? later : earlier;
}

}  // namespace

void DeviceCache::run_maintenance(StreamState& caller, bool ends_capture) {
  if (forked_) {
    // This keeps allocations off the hit path, so that they reach refuse_if_forked().
    schedule_.run_at_next_call();
    return;
  }
  const StreamRef keep_caller(caller);
  std::optional<Release> release =
      releases_.step(backend_.now(), {.stream = &caller, .ends_capture = ends_capture});
  journal_.refresh_mirror();
  if (timer_.unreported) [[unlikely]] {
    release = combined(std::exchange(timer_.unreported, {}), release);
    release->reserved = journal_.tally().reserved;
  }
  const bool wake = timer_.on && !timer_.awake && releases_.owed();
  if (!release && !wake) return;
  timer_.awake |= wake;
  bool no_thread = false;
  {
    const DeviceUnlock telling(mutex_);
    no_thread = wake && !attempt(owner_.wake_timer);
    if (release) attempt([&] { owner_.on_release(*release); });
  }
  if (no_thread) timer_.awake = false;  // so that later maintenance tries again
}

void DeviceCache::release() {
  std::optional<Release> release;
  {
    const DeviceLock lock(mutex_);
    journal_.note_release_request();
    if (!forked_) release = releases_.release_on_request();
    if (release) release = combined(std::exchange(timer_.unreported, {}), release);
  }
  if (!release) return;
  attempt([&] { owner_.on_release(*release); });
  imports_.close_unused();
}

void DeviceCache::return_pools(PoolName name) {
  const DeviceLock lock(mutex_);
  if (!forked_) reclaimer_.return_pools(name);
}

// A job that is making calls runs its own maintenance, and the timer only prompts it.
std::optional<Nanos> DeviceCache::run_timer_step() {
  const DeviceLock lock(mutex_);
  timer_.awake &= timer_.on && !forked_;
  if (!timer_.awake) return {};
  schedule_.run_at_next_call();
  const std::uint64_t calls = journal_.tally().allocations + journal_.tally().frees;
  if (std::exchange(timer_.calls_at_last_step, calls) != calls) return kTimerPeriod;
  // Between reviews it changes nothing, so the figures of a job that makes no calls stand still.
  if (releases_.has_work(backend_.now())) {
    if (captures_.under_way(Gate::Look::kEverywhere)) return kTimerPeriod;
    if (!attempt([this] { backend_.check_context(device_.index); })) {
      timer_.awake = false;
      return {};
    }

    const std::optional<Release> release = releases_.step(backend_.now(), {.is_timer = true});

    timer_.unreported = combined(timer_.unreported, release);
    schedule_.run_at_next_call();
    if (reclaimer_.out_of_time()) return kPauseBetweenSlices;
  }
  timer_.awake = releases_.owed_without_calls();
  return timer_.awake ? std::optional(kTimerPeriod) : std::nullopt;
}

}  // namespace tally
