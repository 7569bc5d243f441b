#include "allocator/allocator.h"

#include <cstdio>

#include "accounting/summary.h"
#include "allocator/device/hit_path.h"
#include "allocator/peers.h"
#include "base/text.h"

namespace tally {
namespace {

Hosting with_only(const std::shared_ptr<Backend>& backend, Hosting hosting) {
  const DeviceType type = backend->type();
  hosting.backend = [=](DeviceType wanted) { return wanted == type ? backend : nullptr; };
  if (type != DeviceType::kCpu) hosting.gpu_type = [type] { return type; };
  return hosting;
}

}  // namespace

Allocator::Allocator(Hosting hosting, Settings settings)
    : configuration(std::move(hosting), std::move(settings), devices) {
  if (!configuration.hosting.simulated) timer_.emplace([this] { return run_timer_step(); });
}

Allocator::Allocator(const std::shared_ptr<Backend>& only_backend, Settings settings,
                     Hosting hosting)
    : Allocator(with_only(only_backend, std::move(hosting)), std::move(settings)) {}

Allocator::~Allocator() {
  if (const auto hook = configuration.hosting.on_close) attempt([&] { hook(*this); });
  timer_.reset();
  attempt([this] { finish(); });
}

DeviceCache& Allocator::open(Device device) {
  const auto on_release = [this](const Release& release) {
    log_summary();
    listeners.report(release);
  };
  const auto wake_timer = [this] {
    if (timer_) timer_->wake();
  };
  const auto ask_neighbours = [this](const std::string& uuid, Bytes wanted, Nanos patience) {
    const auto ask = configuration.hosting.ask_neighbours;
    return ask != nullptr && ask(*this, uuid, wanted, patience);
  };
  return configuration.open(
      device, *this, ledger,
      {on_release, wake_timer, [this] { look_around(*this); }, ask_neighbours});
}

Address Allocator::check_and_allocate(const Request& request) {
  if ((request.alignment & (request.alignment - 1)) != 0) {
    throw Error(Errc::kInvalidArgument, "the alignment ", request.alignment,
                " is not a power of two");
  }
  if (request.size == 0) return 0;
  DeviceCache& cache = device(request.device);
  if (request.region != nullptr) configuration.allow_regions(cache);
  return cache.allocate(request);
}

void Allocator::reject_foreign(Address address) {
  throw Error(Errc::kInvalidPointer, "cannot free ", hex(address),
              ": it is not in this allocator's memory: a foreign pointer, or a double free");
}

bool Allocator::search_and_deallocate(Address address, Stream stream, DeviceType hinted,
                                      bool own_may_be_gone) {
  if (address == 0) return true;
  for (const auto& it : devices.all()) {
    if (!it->deallocate(address, stream, own_may_be_gone)) continue;
    last_found(hinted) = it.get();
    write_trace();
    return true;
  }
  for (const auto& it : devices.all()) {
    if (!it->views.covers(address)) continue;
    const std::optional<Placement> found = it->locate(address);
    throw Error(
        Errc::kInvalidPointer, "cannot free ", hex(address), ": ",
        found ? concat("it points into the live block at ", hex(found->block.address),
                       ", not at its start")
              : concat("a double free, as no block is live there on ", to_string(it->device())));
  }
  return false;
}

bool Allocator::record_stream(Address address, Stream stream, std::optional<int> stream_device,
                              Lifetime lifetime) const {
  const auto record = [&](auto& it) {
    return it->record_stream(address, stream, stream_device, lifetime);
  };
  return address != 0 && std::ranges::any_of(devices.all(), record);
}

std::optional<Placement> Allocator::locate(Address address, std::optional<Device> hint) const {
  DeviceCache* const hinted = hint ? devices.find(*hint) : nullptr;
  std::optional<Placement> found = hinted != nullptr ? hinted->locate(address) : std::nullopt;
  for (const auto& it : devices.all()) {
    if (!found) found = it->locate(address);
  }
  return found;
}

Placement Allocator::require_live(Address address) const {
  if (const std::optional<Placement> found = locate(address)) return *found;
  throw Error(Errc::kInvalidPointer, "invalid device pointer: ", hex(address),
              " is in no live block of tallyalloc");
}

Placement Allocator::segment_of(Address address) const {
  const Placement found = require_live(address);
  if (!found.paged) return found;
  throw Error(Errc::kInvalidArgument, "the block at ", hex(address),
              " is made of pages, and has no base allocation; "
              "set mode=segments to have one behind each block");
}

void Allocator::release(Selection selection) const {
  for (const auto& it : devices.all()) {
    if (!selection.contains(it->device())) continue;
    it->pauses.forget_freed();
    if (it->releases.release()) it->imports.close_unused();
  }
}

std::optional<Nanos> Allocator::run_timer_step() const {
  std::optional<Nanos> soonest;
  for (const auto& it : devices.all()) {
    if (const auto delay = it->releases.run_timer_step())
      soonest = std::min(*delay, soonest.value_or(*delay));
  }
  return soonest;
}

void Allocator::report_failure(const Request& request, const Shortage& shortage) {
  if (configuration.trace != nullptr) configuration.trace->write();
  if (const auto hook = configuration.hosting.on_failure)
    attempt([&] { hook(*this, request, shortage); });
}

void Allocator::finish() const {
  if (devices.all().empty()) return;
  if (configuration.trace != nullptr) configuration.trace->finish();
  log_summary();
}

void Allocator::log_summary() const {
  if (!configuration.logs()) return;
  std::fputs(format_summary(ledger.snapshot(), wants_colour(stderr)).c_str(), stderr);
  if (const std::uint64_t count = tolerated_errors(); count > 0) {
    tell_user(concat("recovered from ", count_of(count, "error"), " in this process"));
  }
}

void Allocator::validate() const {
  for (const auto& it : devices.all()) it->views.validate();
}

void Allocator::after_fork() {
  ledger.drop_mirrors();
  if (configuration.trace != nullptr) configuration.trace->after_fork();
  for (const auto& it : devices.all()) it->after_fork();
}

}  // namespace tally
