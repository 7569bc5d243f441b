// The Allocator's part in regions, pauses and overflow: which devices they apply to.
#include "allocator/allocator.h"
#include "allocator/device/device_cache.h"
#include "base/text.h"

namespace tally {
namespace {

[[noreturn]] void refuse_region(std::string_view where, std::string_view reason) {
  throw Error(Errc::kDriver,
              concat("a region needs pages, but ", where, " can use only segments: ", reason));
}

}  // namespace

// That buffers may be exported is a reason for segments only outside regions: a program that asks
// for a region knows that its blocks will be pages.
void Allocator::allow_regions(DeviceCache& cache) {
  if (cache.allows_regions() || cache.device() == kPinnedHost || cache.forked()) return;
  const MutexLock lock(mutex_);
  HostProgram host = host_source_ ? host_source_() : HostProgram{};
  host.exporter.clear();
  const ModeChoice mode =
      choose_mode(cache.backend(), cache.device(), settings_.mode, host, cache.paging());
  if (!mode.pages()) refuse_region(to_string(cache.device()), mode.reason);
  cache.allow_regions(mode.paging);
}

void Allocator::check_regions(std::optional<Device> device) {
  if (settings().mode == Mode::kSegments) refuse_region("this process", "set by mode=segments");
  if (device) return allow_regions(cache(*device));
  for (DeviceCache* const it : to_pause()) allow_regions(*it);
}

std::vector<DeviceCache*> Allocator::to_pause() {
  std::vector<DeviceCache*> gpus;
  any_cache([&](DeviceCache& it) {
    if (it.device().is_gpu()) gpus.push_back(&it);
    return false;
  });
  DeviceCache* const host = find(kHost);
  return gpus.empty() && host != nullptr ? std::vector{host} : gpus;
}

Paused Allocator::pause(Region region, bool keep) {
  Paused result;
  for (DeviceCache* const it : to_pause()) {
    result.moved += it->pause(region, keep, accessors_of(it->device()));
    write_trace();
    const Bytes stayed = it->unpausable(region);
    if (stayed == 0) continue;
    const ModeChoice mode = it->mode();
    result.stayed += concat(
        result.stayed.empty() ? "" : ". ", format_bytes(stayed), " of live memory stays on ",
        to_string(it->device()), ", as only pages can be paused and it is in segments (",
        mode.pages() || region != nullptr ? "those of a pool, or from a time when pages were off"
                                          : mode.reason,
        ")");
  }
  return result;
}

// The host's memory is resumed too, in case a GPU has come into use since it was paused.
Bytes Allocator::resume(Region region) {
  Bytes moved = 0;
  any_cache([&](DeviceCache& it) {
    if (it.has_pages()) moved += it.resume(region);
    write_trace();
    return false;
  });
  return moved;
}

Bytes Allocator::bring_back() {
  Bytes moved = 0;
  for (DeviceCache* const it : to_pause()) {
    moved += it->bring_back(accessors_of(it->device()));
    write_trace();
  }
  return moved;
}

}  // namespace tally
