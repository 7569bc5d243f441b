// What the Allocator tells those who ask, and those who listen.
#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cstdio>

#include "accounting/summary.h"
#include "allocator/allocator.h"
#include "allocator/device/device_cache.h"
#include "allocator/recorder.h"
#include "base/attempt.h"

namespace tally {

std::optional<Placement> Allocator::locate(Address address, std::optional<Device> hint) {
  DeviceCache* const hinted = hint ? find(*hint) : nullptr;
  std::optional<Placement> found = hinted != nullptr ? hinted->locate(address) : std::nullopt;
  if (!found) any_cache([&](DeviceCache& it) { return (found = it.locate(address)).has_value(); });
  return found;
}

std::vector<SegmentView> Allocator::layout(Device device, std::optional<PoolId> pool,
                                           const std::function<void()>& meanwhile) {
  DeviceCache* const found = find(device);
  return found != nullptr ? found->layout(pool, meanwhile) : std::vector<SegmentView>();
}

std::vector<Holder> Allocator::holders(Device device) {
  DeviceCache* const found = find(device);
  return found != nullptr ? found->holders() : std::vector<Holder>();
}

Bytes Allocator::largest_idle(Device device) {
  DeviceCache* const found = find(device);
  return found != nullptr ? found->largest_idle() : 0;
}

void Allocator::mark_step() {
  {
    const MutexLock lock(growth_mutex_);
    const std::uint64_t step = ++steps_;
    const bool sampled = growth_.wants(step);
    if (sampled) growth_.begin_sample(step);
    any_cache([&](DeviceCache& cache) TALLY_REQUIRES(growth_mutex_) {
      cache.note_step(step);
      for (const Holder& it : sampled ? cache.holders() : std::vector<Holder>()) {
        growth_.add({cache.device(), it.tag, it.site}, it.requested, it.blocks);
      }
      return false;
    });
  }
  if (cache_count_ > 0) write_trace();
}

std::vector<Growing> Allocator::growth() {
  const MutexLock lock(growth_mutex_);
  std::vector<Growing> all;
  for (const auto& [key, latest, trend] : growth_.findings()) {
    const auto [device, tag, site] = key;
    all.push_back({device, {tag, site, latest.bytes, latest.blocks}, trend.per_step});
  }
  return all;
}

void Allocator::add_observer(Observer& observer) {
  const MutexLock lock(mutex_);
  if (std::ranges::count(observers_, &observer) > 0) return;
  absl::Cleanup undo = [&]() TALLY_REQUIRES(mutex_) { drop_observer(observer); };
  observers_.push_back(&observer);
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->add_observer(observer);
  std::move(undo).Cancel();
}

void Allocator::remove_observer(Observer& observer) {
  const MutexLock lock(mutex_);
  drop_observer(observer);
}

void Allocator::drop_observer(Observer& observer) noexcept {
  std::erase(observers_, &observer);
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->remove_observer(observer);
}

ListenerId Allocator::add_release_listener(ReleaseListener listener) {
  const MutexLock lock(mutex_);
  return listeners_.emplace(ListenerId{++listeners_ever_}, std::move(listener)).first->first;
}

bool Allocator::remove_release_listener(ListenerId id) {
  const MutexLock lock(mutex_);
  return listeners_.erase(id) > 0;
}

void Allocator::report_failure(const Request& request, const Shortage& shortage) {
  if (recorder_ != nullptr) recorder_->write();
  if (hooks_.on_failure != nullptr) attempt([&] { hooks_.on_failure(request, shortage); });
}

void Allocator::report_release(const Release& release) {
  log_summary();
  thread_local bool reporting = false;
  if (reporting) return;
  std::map<ListenerId, ReleaseListener> listeners;
  {
    const MutexLock lock(mutex_);
    listeners = listeners_;
  }
  reporting = true;
  for (const auto& entry : listeners) attempt([&] { entry.second(release); });
  reporting = false;
}

void Allocator::set_log(bool on) {
  log_ = on;
  if (!on) error_log_.reset();
  if (on && !error_log_) error_log_.emplace();
}

void Allocator::log_summary() {
  if (!log_) return;
  std::fputs(format_summary(ledger_.snapshot(), wants_colour(stderr)).c_str(), stderr);
  if (const std::uint64_t count = tolerated_errors(); count > 0) {
    tell_user(concat("recovered from ", count_of(count, "error"), " in this process"));
  }
}

void Allocator::validate() {
  any_cache([](DeviceCache& it) {
    it.validate();
    return false;
  });
}

}  // namespace tally
