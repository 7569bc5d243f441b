#include "allocator/configuration.h"

#include <cmath>

#include "base/text.h"

namespace tally {
namespace {

/// A share of the host's memory would be more than most jobs ever free. An adaptive release does a
/// steady job no harm, so this can be small.
constexpr Bytes kHostThreshold = 256 * kMiB;

}  // namespace

Configuration::Configuration(Hosting its_hosting, Settings settings, Devices& devices)
    : hosting(std::move(its_hosting)),
      devices_(devices),
      settings_(std::move(settings)),
      logs_(settings_.log) {
  if (logs_) error_log_.emplace();
  note_lines(false, settings_.lines);
}

Settings Configuration::change(std::string_view text) {
  const MutexLock lock(mutex_);
  Settings wanted = settings_.with(text);
  const auto keep = [this](std::string_view key, bool changes) {
    if (!changes || devices_.all().empty()) return;
    throw Error(Errc::kBadSetting, key,
                " cannot change once a device is in use; set it before the first allocation");
  };
  keep("mode", wanted.mode != settings_.mode);
  keep("streams", wanted.durable_streams != settings_.durable_streams);
  keep("trace", wanted.trace != settings_.trace);
  keep("top", wanted.top != settings_.top);
  keep("oom_reports", wanted.oom_reports != settings_.oom_reports);
  if (wanted.trace != settings_.trace) trace.reset();
  std::swap(settings_, wanted);
  note_lines(wanted.lines, settings_.lines);
  logs_ = settings_.log;
  if (!logs_) error_log_.reset();
  if (logs_ && !error_log_) error_log_.emplace();
  apply();
  return wanted;
}

void Configuration::set_fraction(Device device, double fraction) {
  if (std::isnan(fraction) || fraction < 0 || fraction > 1) {
    throw Error(Errc::kInvalidArgument, "invalid fraction ", fixed(fraction, 3),
                ": it has to be from 0 to 1");
  }
  const MutexLock lock(mutex_);
  fractions_[device] = fraction;
  if (fraction == 1) fractions_.erase(device);
  if (DeviceCache* const found = devices_.find(device)) tune(*found);
}

double Configuration::fraction(Device device) {
  const MutexLock lock(mutex_);
  const Amount limit = settings_.limit;
  double share = limit.share > 0 ? limit.share : 1;
  if (limit.bytes != kUnlimited) {
    share = static_cast<double>(limit.bytes) /
            static_cast<double>(backend_for(device).describe(device.index).memory);
  }
  return std::min(share, fractions_.contains(device) ? fractions_[device] : 1);
}

void Configuration::allow_timer(DeviceType type) {
  const MutexLock lock(mutex_);
  types_[type].timer_allowed = true;
  apply();
}

void Configuration::set_reuse_in_graphs(bool on) {
  const MutexLock lock(mutex_);
  if (std::exchange(reuse_in_graphs_, on) != on) apply();
}

void Configuration::set_max_split_size(Bytes size) {
  const MutexLock lock(mutex_);
  if (std::exchange(max_split_size_, size) != size) apply();
}

void Configuration::review_modes() {
  const MutexLock lock(mutex_);
  for (const auto& it : devices_.all()) {
    if (!it->device().is_gpu() || it->driver().forked()) continue;
    it->set_mode(pick_mode(it->driver().backend, it->device(), it->views.paging()));
  }
}

void Configuration::review_program() {
  const std::uint64_t version = hosting.program_version();
  if (reviewed_version_.exchange(version) != version) review_modes();
}

// That buffers may be exported is a reason for segments only outside regions: a program that asks
// for a region knows that its blocks will be pages. Pinned memory ignores regions.
void Configuration::allow_regions(DeviceCache& cache) {
  const DeviceDriver& driver = cache.driver();
  if (cache.allows_regions() || !driver.index || driver.forked()) return;
  const MutexLock lock(mutex_);
  HostProgram program = hosting.program();
  program.exporter.clear();
  const ModeChoice mode =
      choose_mode(driver.backend, driver.device, settings_.mode, program, cache.views.paging());
  if (!mode.pages()) refuse_region(to_string(driver.device), mode.reason);
  cache.allow_regions(mode.paging);
}

DeviceCache& Configuration::open(Device device, Allocator& allocator, Ledger& ledger,
                                 CacheOwner owner) {
  const MutexLock lock(mutex_);
  if (DeviceCache* const found = devices_.find(device)) return *found;
  Backend& backend = backend_for(device);
  ModeChoice mode = pick_mode(backend, device, nullptr);
  if (trace == nullptr && !settings_.trace.empty()) {
    if (hosting.open_trace == nullptr) throw Error(Errc::kBadSetting, "trace: it has no use here");
    trace = hosting.open_trace(settings_.trace, mode.pages());
  }

  auto cache =
      std::make_unique<DeviceCache>(backend, device, ledger.account(device),
                                    settings_.durable_streams, last_pool_, std::move(owner));
  cache->set_mode(std::move(mode));
  if (trace != nullptr) cache->with_journal([this](Journal& it) { it.add_observer(*trace); });
  tune(*cache);
  if (hosting.on_open != nullptr)
    attempt([&, &settings = settings_] { hosting.on_open(allocator, *cache, settings); });
  return devices_.add(std::move(cache));
}

Backend& Configuration::backend_for(Device device) {
  if (device == kPinnedHost) device = {hosting.gpu_type(), 0};
  std::shared_ptr<Backend>& backend = types_[device.type].backend;
  if (backend == nullptr) backend = hosting.backend(device.type);
  if (backend == nullptr) {
    throw Error(Errc::kNoDevice, "there is no ", to_string(device.type), " back end");
  }
  require_device(*backend, device);
  return *backend;
}

ModeChoice Configuration::pick_mode(Backend& backend, Device device, const Paging* known) {
  const HostProgram program = hosting.program();
  ModeChoice mode = choose_mode(backend, device, settings_.mode, program, known);
  mode.streams = device.is_gpu() ? program.streams : nullptr;
  if (logs_) tell_user(concat(to_string(device), " uses ", mode.text()));
  if (static std::atomic_flag told; device.is_gpu() && !backend.malloc_replaced_by().empty()) {
    tell_once(told, mode.reason, ", in segments as under PyTorch. It goes back only on request");
  }
  if (static std::atomic_flag told; !mode.paging.risk.empty()) {
    tell_once(told, "mode=pages has a risk here: ", mode.paging.risk);
  }
  return mode;
}

Bytes Configuration::threshold_for(const DeviceDriver& driver) {
  if (settings_.release_threshold) return settings_.release_threshold->on(driver.capacity);
  if (!driver.device.is_gpu()) {
    return driver.device == kHost && settings_.policy() == ReleasePolicy::kAdaptive ? kHostThreshold
                                                                                    : 0;
  }
  Bytes& smallest = types_[driver.device.type].smallest_gpu;
  if (smallest == 0) {
    Bytes least = driver.capacity;
    for (int index = 0; index < driver.backend.device_count(); ++index) {
      least = std::min(least, driver.backend.describe(index).memory);
    }
    smallest = least;
  }
  return smallest / 3;
}

TimerUse Configuration::timer_for(const DeviceDriver& driver) {
  // Freeing pinned memory could disturb a capture on any GPU.
  if (!driver.index || settings_.timer == false) return TimerUse::kOff;
  const DeviceType type = driver.device.type;
  if (settings_.timer || types_[type].timer_allowed || type == DeviceType::kCpu)
    return TimerUse::kOn;
  // On HIP even polling an event can break a capture. A simulation has no thread.
  return type == DeviceType::kCuda && !hosting.simulated ? TimerUse::kPassive : TimerUse::kOff;
}

void Configuration::tune(DeviceCache& cache) {
  const DeviceDriver& driver = cache.driver();
  const Bytes limit = settings_.limit.on(driver.capacity);
  const auto own = fractions_.find(driver.device);
  const Bytes share = own == fractions_.end()
                          ? kUnlimited
                          : static_cast<Bytes>(own->second * static_cast<double>(driver.capacity));
  const Bytes headroom = settings_.headroom ? settings_.headroom->on(driver.capacity)
                                            : Headroom::usual(driver.capacity);
  cache.tune({threshold_for(driver), settings_.policy(), std::min(limit, share), share < limit,
              settings_.cache_limit.on(driver.capacity), settings_.moves, settings_.trim,
              timer_for(driver), reuse_in_graphs_, settings_.overflow, hosting.simulated,
              driver.device.is_gpu() ? max_split_size_ : kUnlimited, settings_.paging,
              driver.device.is_gpu() ? headroom : 0,
              settings_.lines || !settings_.oom_reports.empty()});
}

}  // namespace tally
