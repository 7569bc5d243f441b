// The Allocator's part in regions, pauses and overflow: which devices they apply to.
#include <absl/cleanup/cleanup.h>

#include <list>

#include "allocator/allocator.h"
#include "allocator/device/pause_transaction.h"
#include "base/text.h"

namespace tally {
namespace {

[[noreturn]] void refuse_region(std::string_view where, std::string_view reason) {
  throw Error(Errc::kDriver,
              concat("a region needs pages, but ", where, " can use only segments: ", reason));
}

bool undo(std::list<PauseTransaction>& parts) {
  bool undone = true;
  for (PauseTransaction& it : parts) undone &= it.undo();
  return undone;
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

Paused Allocator::pause(const PauseTarget& target, const Keeping& keeping) {
  const absl::Cleanup write = [this] { write_trace(); };
  std::list<PauseTransaction> parts;
  PauseOutcome outcome(target);
  Paused result;
  try {
    for (DeviceCache* const it : to_pause())
      parts.emplace_back(*it, target).prepare_pause(keeping, outcome);
    result = outcome.result();
    for (PauseTransaction& it : parts) it.evict(accessors_of(it.device()));
  } catch (const std::exception& error) {
    if (undo(parts)) throw;
    throw Error(Errc::kDriver,
                concat(error.what(),
                       ". The driver has also failed to undo the pause. No contents are "
                       "lost, but the memory must not be used before a resume has worked"));
  }
  for (PauseTransaction& it : parts) it.commit_pause(keeping.all);
  return result;
}

// The host's memory is resumed too, in case a GPU has come into use since it was paused.
Bytes Allocator::resume(const PauseTarget& target) {
  const absl::Cleanup write = [this] { write_trace(); };
  Bytes moved = 0;
  try {
    std::list<PauseTransaction> parts;
    absl::Cleanup if_it_fails = [&parts] { undo(parts); };
    any_cache([&](DeviceCache& it) {
      if (it.has_pages()) parts.emplace_back(it, target).restore();
      return false;
    });
    std::move(if_it_fails).Cancel();
    for (PauseTransaction& it : parts) moved += it.commit_resume();
  } catch (const OutOfMemory& error) {
    report_failure({}, error.shortage());
    throw;
  }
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
