// How the Allocator's settings change, and reach each device.
#include <algorithm>
#include <cmath>
#include <utility>

#include "allocator/allocator.h"
#include "allocator/device/device_cache.h"
#include "allocator/recorder.h"
#include "base/text.h"

namespace tally {
namespace {

/// A share of the host's memory would be more than most jobs ever free. An adaptive release does a
/// steady job no harm, so this can be small.
constexpr Bytes kHostThreshold = 256 * kMiB;

}  // namespace

ModeChoice Allocator::pick_mode(Backend& backend, Device device,
                                const std::optional<Paging>& known) {
  const HostProgram host = host_source_ ? host_source_() : HostProgram{};
  ModeChoice mode = choose_mode(backend, device, settings_.mode, host, known);
  mode.streams = device.is_gpu() ? host.streams : nullptr;
  if (log_) tell_user(concat(to_string(device), " uses ", mode.text()));
  static std::atomic_flag told_of_stepping_aside;
  if (device.is_gpu() && !backend.malloc_replaced_by().empty() &&
      !told_of_stepping_aside.test_and_set()) {
    tell_user(concat(mode.reason, ", in segments as under PyTorch. It goes back only on request"));
  }
  static std::atomic_flag told_of_risk;
  if (!mode.paging.risk.empty() && !told_of_risk.test_and_set()) {
    tell_user(concat("mode=pages has a risk here: ", mode.paging.risk));
  }
  return mode;
}

ModeChoice Allocator::mode(Device device) {
  return cache(device).mode();
}

bool Allocator::has_pages(Device device) {
  return cache(device).has_pages();
}

void Allocator::review_modes() {
  const MutexLock lock(mutex_);
  any_cache([this](DeviceCache& it) TALLY_REQUIRES(mutex_) {
    if (!it.device().is_gpu() || it.forked()) return false;
    it.set_mode(pick_mode(it.backend(), it.device(), it.paging()));
    return false;
  });
}

void Allocator::meet_stream(Device device, Stream stream) {
  cache(device).meet_stream(stream);
}

bool Allocator::in_green_context(Device device) {
  return cache(device).backend().in_green_context(device.index);
}

void Allocator::tune(DeviceCache& cache) {
  const Device device = cache.device();
  Bytes threshold = settings_.threshold_on(cache.capacity());
  if (!settings_.release_threshold && device.is_gpu()) {
    Bytes& smallest = smallest_gpu_[slot(device.type)];
    if (smallest == 0) {
      Backend& backend = backend_for(device);
      Bytes least = cache.capacity();
      for (int index = 0; index < backend.device_count(); ++index) {
        least = std::min(least, backend.describe(index).memory);
      }
      smallest = least;
    }
    threshold = smallest / 3;
  }
  if (!settings_.release_threshold && device == kHost &&
      settings_.policy() == ReleasePolicy::kAdaptive) {
    threshold = kHostThreshold;
  }
  // Freeing pinned memory could disturb a capture on any GPU.
  const bool timer =
      device != kPinnedHost && settings_.timer.value_or(timer_allowed_[slot(device.type)]);
  Bytes limit = settings_.limit_on(cache.capacity());
  // PyTorch's memory fraction limits what is taken from then on, and never waits for the device.
  Cause limit_cause = Cause::kSetting;
  if (const auto own = fractions_.find(device); own != fractions_.end()) {
    const auto share = static_cast<Bytes>(own->second * static_cast<double>(cache.capacity()));
    if (share < limit) limit_cause = Cause::kUnasked;
    limit = std::min(limit, share);
  }
  cache.tune({threshold, settings_.policy(), limit, limit_cause,
              settings_.cache_limit_on(cache.capacity()), settings_.moves, settings_.trim, timer,
              reuse_in_graphs_, settings_.overflow, !timer_.has_value()});
}

void Allocator::tune_all() {
  any_cache([this](DeviceCache& it) TALLY_REQUIRES(mutex_) {
    tune(it);
    return false;
  });
}

void Allocator::set_reuse_in_graphs(bool on) {
  const MutexLock lock(mutex_);
  if (std::exchange(reuse_in_graphs_, on) != on) tune_all();
}

void Allocator::allow_timer(DeviceType type) {
  const MutexLock lock(mutex_);
  timer_allowed_[slot(type)] = true;
  tune_all();
}

void Allocator::set_fraction(Device device, double fraction) {
  if (std::isnan(fraction) || fraction < 0 || fraction > 1) {
    throw Error(Errc::kInvalidArgument,
                concat("invalid fraction ", fixed(fraction, 3), ": it has to be from 0 to 1"));
  }
  const MutexLock lock(mutex_);
  fractions_[device] = fraction;
  if (fraction == 1) fractions_.erase(device);
  if (DeviceCache* const found = find(device)) tune(*found);
}

double Allocator::fraction(Device device) {
  const MutexLock lock(mutex_);
  double share = settings_.limit_fraction;
  if (settings_.limit != kUnlimited) {
    share = static_cast<double>(settings_.limit) /
            static_cast<double>(backend_for(device).describe(device.index).memory);
  }
  const auto own = fractions_.find(device);
  return std::min(share, own != fractions_.end() ? own->second : 1);
}

Settings Allocator::settings() const {
  const MutexLock lock(mutex_);
  return settings_;
}

Settings Allocator::configure(std::string_view text) {
  const MutexLock lock(mutex_);
  Settings wanted = settings_.with(text);
  const char* const frozen = wanted.mode != settings_.mode                         ? "mode"
                             : wanted.durable_streams != settings_.durable_streams ? "streams"
                             : wanted.trace != settings_.trace                     ? "trace"
                             : wanted.top != settings_.top                         ? "top"
                             : wanted.oom_reports != settings_.oom_reports         ? "oom_reports"
                                                                                   : nullptr;
  if (frozen != nullptr && cache_count_ > 0) {
    throw Error(Errc::kBadSetting, concat(frozen,
                                          " cannot change once a device is in use; set it "
                                          "before the first allocation"));
  }
  if (wanted.trace != settings_.trace) recorder_.reset();
  std::swap(settings_, wanted);
  set_log(settings_.log);
  tune_all();
  return wanted;
}

}  // namespace tally
