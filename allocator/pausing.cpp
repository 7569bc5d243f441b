#include "allocator/pausing.h"

namespace tally {
namespace {

using Turns = std::list<std::pair<DeviceCache*, Pauses::Turn>>;

std::vector<DeviceCache*> to_pause(const Devices& devices) {
  std::vector<DeviceCache*> gpus;
  for (const auto& it : devices.all()) {
    if (it->device().is_gpu()) gpus.push_back(it.get());
  }
  DeviceCache* const host = devices.find(kHost);
  return gpus.empty() && host != nullptr ? std::vector{host} : gpus;
}

Pauses::Turn& take_turn(Turns& turns, DeviceCache& cache) {
  return turns.emplace_back(&cache, cache.pauses.take_turn()).second;
}

bool undo(const Turns& turns) {
  bool undone = true;
  for (const auto& [cache, turn] : turns) undone &= cache->pauses.undo(turn);
  return undone;
}

}  // namespace

void check_regions(Allocator& allocator, std::optional<Device> device) {
  Configuration& configuration = allocator.configuration;
  if (configuration.settings().mode == Mode::kSegments)
    refuse_region("this process", "set by mode=segments");
  if (device) return configuration.allow_regions(allocator.device(*device));
  for (DeviceCache* const it : to_pause(allocator.devices)) configuration.allow_regions(*it);
}

Paused pause(Allocator& allocator, const PauseTarget& target, const Keeping& keeping) {
  Turns turns;
  PauseOutcome outcome(target);
  Paused result;
  try {
    for (DeviceCache* const it : to_pause(allocator.devices)) {
      it->pauses.prepare_pause(take_turn(turns, *it), target, keeping, outcome);
    }
    result = outcome.result();
    for (const auto& [cache, turn] : turns) cache->pauses.evict(turn, cache->peers());
  } catch (const std::exception& error) {
    if (undo(turns)) throw;
    throw Error(Errc::kDriver, error.what(),
                ". The driver has also failed to undo the pause. No contents are "
                "lost, but the memory must not be used before a resume has worked");
  }
  for (const auto& [cache, turn] : turns) cache->pauses.commit_pause(turn, target);
  return result;
}

// The host's memory is resumed too, in case a GPU has come into use since it was paused.
Bytes resume(Allocator& allocator, const PauseTarget& target) {
  Bytes moved = 0;
  try {
    Turns turns;
    absl::Cleanup if_it_fails = [&turns] { undo(turns); };
    for (const auto& it : allocator.devices.all()) {
      if (it->views.paging() != nullptr) it->pauses.restore(take_turn(turns, *it), target);
    }
    std::move(if_it_fails).Cancel();
    for (const auto& [cache, turn] : turns) moved += cache->pauses.commit_resume(turn, target);
  } catch (const OutOfMemory& error) {
    allocator.report_failure({}, error.shortage());
    throw;
  }
  return moved;
}

Bytes bring_back(Allocator& allocator) {
  Bytes moved = 0;
  for (DeviceCache* const it : to_pause(allocator.devices))
    moved += it->pauses.bring_back(it->peers());
  return moved;
}

}  // namespace tally
