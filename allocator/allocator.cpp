#include "allocator/allocator.h"

#include <algorithm>
#include <utility>

#include "allocator/device/hit_path.h"
#include "allocator/recorder.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {

Allocator::Allocator(BackendSource backends, Settings settings, HostSource host,
                     GpuGuesser guess_gpu, HostVersion host_version)
    : backend_source_(std::move(backends)),
      host_source_(std::move(host)),
      guess_gpu_(guess_gpu),
      host_version_(host_version),
      settings_(std::move(settings)) {
  const MutexLock lock(mutex_);
  set_log(settings_.log);
}

Allocator::Allocator(const std::shared_ptr<Backend>& only_backend, Settings settings)
    : Allocator(
          [only_backend](DeviceType type) {
            return type == only_backend->type() ? only_backend : nullptr;
          },
          std::move(settings)) {}

Allocator::~Allocator() {
  timer_.reset();
  attempt([this] { finish(); });
}

Backend& Allocator::backend_for(Device device) {
  if (device == kPinnedHost) {
    const auto open = [this](DeviceType it) TALLY_REQUIRES(mutex_) { backend_for({it, 0}); };
    return backend_for(
        {choose_gpu_type(guess_gpu_ != nullptr ? guess_gpu_() : GpuGuess{}, open), 0});
  }
  const DeviceType type = device.type;
  std::shared_ptr<Backend>& backend = backends_[slot(type)];
  if (backend == nullptr) backend = backend_source_(type);
  if (backend == nullptr) {
    throw Error(Errc::kNoDevice, concat("there is no ", to_string(type), " back end"));
  }
  require_device(*backend, device);
  return *backend;
}

void Allocator::require_device(Backend& backend, Device device) {
  const int count = std::min(backend.device_count(), kMostDevices);
  if (device.index >= 0 && device.index < count) return;
  throw Error(Errc::kNoDevice, concat("there is no device ", to_string(device), ": ", count, " ",
                                      to_string(device.type),
                                      count == 1 ? " device is" : " devices are", " visible"));
}

DeviceCache& Allocator::open(Device device) {
  const MutexLock lock(mutex_);
  if (DeviceCache* const found = find(device)) return *found;
  Backend& backend = backend_for(device);
  ModeChoice mode = pick_mode(backend, device, std::nullopt);
  if (recorder_ == nullptr && !settings_.trace.empty()) {
    recorder_ = std::make_unique<Recorder>(settings_.trace, mode.pages());
  }
  auto opened = std::make_unique<DeviceCache>(
      backend, device, ledger_.account(device), settings_.durable_streams,
      CacheOwner{[this](const Release& it) { report_release(it); },
                 [this] {
                   if (timer_) timer_->wake();
                 },
                 [this] { look_around(); }, last_pool_});
  opened->set_mode(std::move(mode));
  if (recorder_ != nullptr) opened->add_observer(*recorder_);
  tune(*opened);
  for (Observer* const observer : observers_) opened->add_observer(*observer);
  if (hooks_.on_open != nullptr)
    attempt([&]() TALLY_REQUIRES(mutex_) { hooks_.on_open(device, settings_); });
  DeviceCache& result = *(caches_[cache_count_] = std::move(opened));
  ++cache_count_;
  by_device_[slot(device.type)][static_cast<std::size_t>(device.index)] = &result;
  return result;
}

Address Allocator::check_and_allocate(const Request& request) {
  if ((request.alignment & (request.alignment - 1)) != 0) {
    throw Error(Errc::kInvalidArgument,
                concat("the alignment ", request.alignment, " is not a power of two"));
  }
  if (request.size == 0) return 0;
  DeviceCache& owner = cache(request.device);
  if (request.region != nullptr) allow_regions(owner);
  return owner.allocate(request);
}

void Allocator::write_trace_if_due() {
  recorder_->write_if_due();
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
  const auto deallocate_in = [&](DeviceCache& it) {
    if (!it.deallocate(address, stream)) return false;
    last_found(hinted) = &it;
    write_trace();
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
             require_device(it.backend(), {it.backend().type(), *stream_device});
             devices = std::uint64_t{1} << *stream_device;
           } else {
             if (device != kPinnedHost) devices = std::uint64_t{1} << device.index;
             if (devices == 0 || it.backend().stream_kind(stream) != StreamKind::kCreated) {
               devices |= accessors_of(device);
               devices |= std::uint64_t{1} << it.backend().current_device();
             }
           }
           it.record_stream(block, devices, stream, lifetime);
           write_trace();
           return true;
         });
}

void Allocator::release(Selection selection) {
  any_cache([&](DeviceCache& it) {
    if (!selection.contains(it.device())) return false;
    if (it.may_have_paused()) it.prune_paused();
    it.release();
    write_trace();
    return false;
  });
}

std::optional<Nanos> Allocator::run_timer_step() {
  std::optional<Nanos> soonest;
  any_cache([&](DeviceCache& it) {
    if (const std::optional<Nanos> delay = it.run_timer_step())
      soonest = std::min(*delay, soonest.value_or(*delay));
    return false;
  });
  return soonest;
}

PoolId Allocator::create_pool(Device device, std::shared_ptr<SegmentSource> source, PoolName name) {
  const PoolId pool{++last_pool_};
  cache(device).create_pool(pool, std::move(source), name);
  write_trace();
  return pool;
}

void Allocator::retain_pool(Device device, PoolId pool) {
  cache(device).add_pool_references(pool, 1);
}

void Allocator::release_pool(Device device, PoolId pool) {
  cache(device).add_pool_references(pool, -1);
  write_trace();
}

void Allocator::set_pool_option(Device device, PoolId pool, PoolOption option, bool on) {
  cache(device).set_pool_option(pool, option, on);
}

void Allocator::return_pools(Selection selection, PoolName name) {
  any_cache([&](DeviceCache& it) {
    if (selection.contains(it.device())) it.return_pools(name);
    return false;
  });
}

void Allocator::begin_capture(Device device, Stream stream, GraphLife life) {
  cache(device).begin_capture(stream, std::move(life));
}

void Allocator::end_capture(Device device, Stream stream) {
  cache(device).end_capture(stream);
}

void Allocator::expect_capture(Device device, std::optional<Stream> stream, Lifetime lifetime,
                               PoolName name, GraphLife life) {
  cache(device).expect_capture(stream, lifetime, name, std::move(life));
}

void Allocator::end_expected_capture(Device device, PoolName name) {
  if (DeviceCache* const found = find(device)) found->end_expected_capture(name);
}

bool Allocator::capturing(Device device) {
  DeviceCache* const found = find(device);
  return found != nullptr && found->capturing();
}

void Allocator::finish() {
  if (cache_count_ == 0) return;
  if (recorder_ != nullptr) recorder_->finish();
  log_summary();
}

void Allocator::after_fork() {
  ledger_.drop_mirrors();
  if (recorder_ != nullptr) recorder_->after_fork();
  for (std::size_t i = 0; i < cache_count_; ++i) caches_[i]->after_fork();
}

}  // namespace tally
