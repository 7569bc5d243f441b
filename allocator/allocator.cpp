#include "allocator/allocator.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <utility>

#include "accounting/summary.h"
#include "accounting/text.h"
#include "allocator/device_cache.h"
#include "allocator/fork_guard.h"
#include "allocator/recorder.h"

namespace tally {
namespace {

using Guard = std::lock_guard<std::mutex>;

std::size_t slot(DeviceType type) {
  return static_cast<std::size_t>(type);
}

}  // namespace

Allocator::Allocator(BackendSource backends, Settings settings, RouteSource route)
    : backend_source_(std::move(backends)),
      route_source_(std::move(route)),
      settings_(std::move(settings)),
      log_(settings_.log) {
  ForkGuard::add(*this);
}

Allocator::Allocator(const std::shared_ptr<Backend>& only_backend, Settings settings)
    : Allocator(
          [only_backend](DeviceType type) {
            return type == only_backend->type() ? only_backend : nullptr;
          },
          std::move(settings)) {}

Allocator::~Allocator() {
  ForkGuard::remove(*this);
  attempt([this] { finish(); });
}

template <typename Visit>
bool Allocator::any_cache(Visit visit) const {
  const std::size_t count = cache_count_;
  for (std::size_t i = 0; i < count; ++i) {
    if (visit(*caches_[i])) return true;
  }
  return false;
}

inline DeviceCache& Allocator::cache(Device device) {
  DeviceCache* const found = find(device);
  return found != nullptr ? *found : open(device);
}

Backend& Allocator::backend_for(Device device) {
  if (device == kPinnedHost) {
    return backend_for({choose_gpu_type([this](DeviceType it) { backend_for({it, 0}); }), 0});
  }
  const DeviceType type = device.type;
  std::shared_ptr<Backend>& backend = backends_[slot(type)];
  if (backend == nullptr) backend = backend_source_(type);
  if (backend == nullptr) {
    throw Error(Errc::kNoDevice, concat("there is no ", to_string(type), " back end"));
  }
  const int count = std::min(backend->device_count(), kMostDevices);
  if (device.index < 0 || device.index >= count) {
    throw Error(Errc::kNoDevice,
                concat("there is no device ", to_string(device), ": ", count, " ", to_string(type),
                       count == 1 ? " device is" : " devices are", " visible"));
  }
  return *backend;
}

DeviceCache& Allocator::open(Device device) {
  const Guard guard(mutex_);
  if (DeviceCache* const found = find(device)) return *found;
  Backend& backend = backend_for(device);
  if (recorder_ == nullptr && !settings_.trace.empty()) {
    recorder_ = std::make_unique<Recorder>(settings_.trace);
  }
  ModeChoice mode =
      choose_mode(backend, device, settings_.mode, route_source_ ? route_source_() : Route{});
  if (log_)
    std::fputs(concat("tallyalloc: ", to_string(device), " uses ", mode.text(), "\n").c_str(),
               stderr);
  auto opened = std::make_unique<DeviceCache>(backend, device, ledger_.account(device),
                                              std::move(mode), settings_.durable_streams,
                                              [this](const Release& it) { report_release(it); });
  tune(*opened);
  for (Observer* const observer : observers_) opened->add_observer(*observer);
  DeviceCache& result = *(caches_[cache_count_] = std::move(opened));
  ++cache_count_;
  by_device_[slot(device.type)][static_cast<std::size_t>(device.index)] = &result;
  return result;
}

void Allocator::tune(DeviceCache& cache) {
  const Device device = cache.device();
  Bytes threshold = settings_.release_threshold.value_or(0);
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
  Bytes limit = settings_.limit_on(cache.capacity());
  if (const auto own = fractions_.find(device); own != fractions_.end()) {
    limit =
        std::min(limit, static_cast<Bytes>(own->second * static_cast<double>(cache.capacity())));
  }
  cache.tune({threshold, settings_.policy(), limit, settings_.cache_limit, settings_.moves,
              settings_.trim});
}

Address Allocator::allocate_slowly(const Request& request) {
  if ((request.alignment & (request.alignment - 1)) != 0) {
    throw Error(Errc::kInvalidArgument,
                concat("the alignment ", request.alignment, " is not a power of two"));
  }
  if (request.size == 0) return 0;
  const Address address = cache(request.device).allocate(request);
  if (recorder_ != nullptr) {
    recorder_->allocated(address, request.size, request.device, request.stream, request.pool);
  }
  return address;
}

void Allocator::reserve(Device device, Bytes size, Stream stream) {
  if (size > 0) cache(device).reserve(size, stream);
}

void Allocator::reject_foreign(Address address) {
  throw Error(
      Errc::kInvalidPointer,
      concat("cannot free ", hex(address),
             ": it is not in this allocator's memory: a foreign pointer, or a double free"));
}

bool Allocator::search_and_deallocate(Address address, Stream stream, DeviceType hinted) {
  if (address == 0) return true;
  if (cache_count_ > 0 && recorder_ != nullptr) recorder_->freeing(address);
  const auto deallocate_in = [&](DeviceCache& it) {
    if (!Hit::deallocate(it, address, stream)) return false;
    last_found(hinted) = &it;
    return true;
  };
  if (any_cache(deallocate_in)) return true;

  return any_cache([&](DeviceCache& it) {
    if (!it.covers(address)) return false;
    const std::optional<Placement> found = it.locate(address);
    throw Error(Errc::kInvalidPointer,
                concat("cannot free ", hex(address), ": ",
                       found ? concat("it points into the live block at ",
                                      hex(found->block.address), ", not at its start")
                             : concat("a double free, as no block is live there on ",
                                      to_string(it.device()))));
  });
}

bool Allocator::record_stream(Address address, Stream stream, std::optional<int> stream_device,
                              Lifetime lifetime) {
  return address != 0 && any_cache([&](DeviceCache& it) {
           const std::optional<Placement> found = it.locate(address);
           if (!found) return false;
           const Address block = found->block.address;
           const Device device = it.device();
           std::uint64_t devices = 0;
           if (stream_device) {
             const Guard guard(mutex_);
             backend_for({it.backend().type(), *stream_device});
             devices = std::uint64_t{1} << *stream_device;
           } else {
             if (device != kPinnedHost) devices = std::uint64_t{1} << device.index;
             if (devices == 0 || it.backend().stream_kind(stream) != StreamKind::kCreated) {
               devices |= accessors_[slot(device.type)][static_cast<std::size_t>(device.index)];
               devices |= std::uint64_t{1} << it.backend().current_device();
             }
           }
           for (; devices != 0; devices &= devices - 1) {
             it.record_stream(block, std::countr_zero(devices), stream, lifetime);
           }
           if (recorder_ != nullptr) recorder_->used(block, stream);
           return true;
         });
}

void Allocator::release(Selection selection) {
  any_cache([&](DeviceCache& it) {
    if (!selection.contains(it.device())) return false;
    if (recorder_ != nullptr) recorder_->released(it.device());
    it.release();
    return false;
  });
}

void Allocator::enable_peer(Device device, Device peer) {
  if (!device.is_gpu() || device.type != peer.type) {
    throw Error(Errc::kInvalidArgument,
                concat(to_string(device), " and ", to_string(peer),
                       " cannot be peers: that takes two GPUs of one type"));
  }
  {
    const Guard guard(mutex_);
    backend_for(device);
  }
  if (device == peer) return;
  DeviceCache& owner = cache(peer);
  owner.backend().enable_peer(device.index, peer.index);
  owner.open_to(device.index);
  accessors_[slot(peer.type)][static_cast<std::size_t>(peer.index)] |= std::uint64_t{1}
                                                                       << device.index;
}

PoolId Allocator::create_pool(Device device, std::shared_ptr<SegmentSource> source, PoolName name) {
  const PoolId pool{++last_pool_};
  cache(device).create_pool(pool, std::move(source), name);
  if (recorder_ != nullptr) recorder_->pool_event("pool_create", device, pool);
  return pool;
}

void Allocator::retain_pool(Device device, PoolId pool) {
  cache(device).reference_pool(pool, 1);
}

void Allocator::release_pool(Device device, PoolId pool) {
  if (cache(device).reference_pool(pool, -1) == 0 && recorder_ != nullptr) {
    recorder_->pool_event("pool_release", device, pool);
  }
}

void Allocator::set_pool_option(Device device, PoolId pool, PoolOption option, bool on) {
  cache(device).set_pool_option(pool, option, on);
}

void Allocator::return_pools(Selection selection) {
  any_cache([&](DeviceCache& it) {
    if (selection.contains(it.device())) it.return_pools();
    return false;
  });
}

void Allocator::begin_capture(Device device, Stream stream) {
  cache(device).begin_capture(stream);
}

void Allocator::end_capture(Device device, Stream stream) {
  cache(device).end_capture(stream);
}

void Allocator::expect_capture(Device device, std::optional<Stream> stream, Lifetime lifetime) {
  cache(device).expect_capture(stream, lifetime);
}

void Allocator::end_expected_captures(Device device) {
  if (DeviceCache* const found = find(device)) found->end_expected_captures();
}

bool Allocator::capturing(Device device) {
  DeviceCache* const found = find(device);
  return found != nullptr && found->capturing();
}

void Allocator::begin_registration(Address block) {
  if (!any_cache([block](DeviceCache& it) { return it.begin_registration(block); })) {
    throw Error(Errc::kInvalidPointer,
                concat("cannot register ", hex(block), ": not a live block"));
  }
}

void Allocator::end_registration(Address block) {
  if (!any_cache([block](DeviceCache& it) { return it.end_registration(block); })) {
    throw Error(Errc::kInvalidPointer, concat(hex(block), " is not registered"));
  }
}

Export Allocator::export_block(Address address) {
  const Placement found = require_live(address);
  return cache(found.device).exports().describe(found, address);
}

void Allocator::export_pages(const PageRun& run, const PageSink& sink) {
  DeviceCache* const owner = find(run.device);
  if (owner == nullptr) throw Error(Errc::kInvalidArgument, "that device has shared nothing");
  owner->exports().supply(run, sink);
}

Address Allocator::import_segment(Device device, const std::string& key, std::string_view handle) {
  return cache(device).imports().open_segment(key, handle);
}

Address Allocator::import_pages(Device device, const std::string& key, Bytes size,
                                const PageSupply& supply) {
  return cache(device).imports().open_pages(key, size, supply);
}

void Allocator::drop_import(Device device, const std::string& key) {
  cache(device).drop_import(key);
}

std::optional<Placement> Allocator::locate(Address address, std::optional<Device> hint) {
  DeviceCache* const hinted = hint ? find(*hint) : nullptr;
  std::optional<Placement> found = hinted != nullptr ? hinted->locate(address) : std::nullopt;
  if (!found) any_cache([&](DeviceCache& it) { return (found = it.locate(address)).has_value(); });
  return found;
}

Placement Allocator::require_live(Address address) {
  if (const std::optional<Placement> found = locate(address)) return *found;
  throw Error(Errc::kInvalidPointer, concat("invalid device pointer: ", hex(address),
                                            " is in no live block of tallyalloc"));
}

Placement Allocator::segment_of(Address address) {
  const Placement found = require_live(address);
  if (!found.paged) return found;
  throw Error(Errc::kInvalidArgument, concat("the block at ", hex(address),
                                             " is made of pages, and has no base allocation; "
                                             "set mode=segments to have one behind each block"));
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

void Allocator::add_observer(Observer& observer) {
  const Guard guard(mutex_);
  if (std::ranges::count(observers_, &observer) > 0) return;
  absl::Cleanup undo = [&] { drop_observer(observer); };
  observers_.push_back(&observer);
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->add_observer(observer);
  std::move(undo).Cancel();
}

void Allocator::remove_observer(Observer& observer) {
  const Guard guard(mutex_);
  drop_observer(observer);
}

void Allocator::drop_observer(Observer& observer) noexcept {
  std::erase(observers_, &observer);
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->remove_observer(observer);
}

ListenerId Allocator::add_release_listener(ReleaseListener listener) {
  const Guard guard(mutex_);
  return listeners_.emplace(ListenerId{++listeners_ever_}, std::move(listener)).first->first;
}

bool Allocator::remove_release_listener(ListenerId id) {
  const Guard guard(mutex_);
  return listeners_.erase(id) > 0;
}

void Allocator::report_release(const Release& release) {
  log_summary();
  thread_local bool reporting = false;
  if (reporting) return;
  std::unique_lock lock(mutex_);
  const auto listeners = listeners_;
  lock.unlock();
  reporting = true;
  for (const auto& entry : listeners) attempt([&] { entry.second(release); });
  reporting = false;
}

void Allocator::set_fraction(Device device, double fraction) {
  if (std::isnan(fraction) || fraction < 0 || fraction > 1) {
    throw Error(Errc::kInvalidArgument,
                concat("invalid fraction ", fixed(fraction, 3), ": it has to be from 0 to 1"));
  }
  const Guard guard(mutex_);
  fractions_[device] = fraction;
  if (fraction == 1) fractions_.erase(device);
  if (DeviceCache* const found = find(device)) tune(*found);
}

double Allocator::fraction(Device device) const {
  const Guard guard(mutex_);
  const auto found = fractions_.find(device);
  return found != fractions_.end() ? found->second : 1;
}

Settings Allocator::settings() const {
  const Guard guard(mutex_);
  return settings_;
}

Settings Allocator::configure(std::string_view text) {
  const Guard guard(mutex_);
  Settings wanted = settings_.with(text);
  const char* const frozen = wanted.mode != settings_.mode                         ? "mode"
                             : wanted.durable_streams != settings_.durable_streams ? "streams"
                             : wanted.trace != settings_.trace                     ? "trace"
                                                                                   : nullptr;
  if (frozen != nullptr && cache_count_ > 0) {
    throw Error(Errc::kBadSetting, concat(frozen,
                                          " cannot change once a device is in use; set it "
                                          "before the first allocation"));
  }
  if (wanted.trace != settings_.trace) recorder_.reset();
  std::swap(settings_, wanted);
  log_ = settings_.log;
  any_cache([this](DeviceCache& it) {
    tune(it);
    return false;
  });
  return wanted;
}

const ModeChoice& Allocator::mode(Device device) {
  return cache(device).mode();
}

void Allocator::log_summary() {
  if (log_) std::fputs(format_summary(ledger_.snapshot(), wants_colour(stderr)).c_str(), stderr);
}

void Allocator::finish() {
  if (cache_count_ == 0) return;
  if (recorder_ != nullptr) recorder_->finish();
  log_summary();
}

void Allocator::validate() {
  any_cache([](DeviceCache& it) {
    it.validate();
    return false;
  });
}

void Allocator::before_fork() {
  mutex_.lock();
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->mapping_mutex().lock();
  ledger_.lock();
  if (recorder_ != nullptr) recorder_->mutex().lock();
}

void Allocator::after_fork(bool in_child) {
  if (recorder_ != nullptr) {
    if (in_child) recorder_->after_fork();
    recorder_->mutex().unlock();
  }
  for (std::size_t i = 0; i < cache_count_; ++i) {
    if (in_child) caches_[i]->after_fork();
    caches_[i]->mapping_mutex().unlock();
  }
  ledger_.unlock();
  mutex_.unlock();
}

}  // namespace tally
