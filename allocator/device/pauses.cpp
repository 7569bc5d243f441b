#include "allocator/device/pauses.h"

#include "allocator/device/miss_handler.h"
#include "allocator/memory/idle_pages.h"
#include "base/attempt.h"
#include "base/text.h"

namespace tally {

Pauses::Turn Pauses::take_turn() {
  memory_.driver.refuse_if_forked();
  return {std::unique_lock(turn_)};
}

void Pauses::prepare_pause(Turn& turn, const PauseTarget& target, const Keeping& keeping,
                           PauseOutcome& outcome) {
  const DeviceLock lock(memory_.driver.mutex);
  paused_.undo(turn.pass.emplace(demand_pass("pause")));
  // A page that has moved keeps its memory for as long as its old address is mapped.
  target.only_regions() ? reclaimer_.finish_returns() : reclaimer_.flush(Cause::kSetting);
  {
    const MappingLock mapping(memory_.driver.mapping.lock_in_order());
    PausePlan plan = plan_pause(memory_.heap, memory_.table, streams_.graphs, target, keeping);
    refuse_if_shared(plan);
    outcome.add(memory_.driver.device, memory_.mode, memory_.heap, plan);
    turn.moved = paused_.begin_pause(std::move(plan));
  }
  outcome.count_moved(turn.moved);
  if (memory_.driver.info.integrated && keeping.all && turn.moved > 0)
    outcome.note_integrated(memory_.driver.device);
  paused_.make_room();
}

void Pauses::evict(const Turn& turn, std::uint64_t peers) {
  const DeviceLock lock(memory_.driver.mutex);
  paused_.evict(*turn.pass, peers);
}

void Pauses::commit_pause(const Turn& turn, const PauseTarget& target) noexcept {
  const DeviceLock lock(memory_.driver.mutex);
  paused_.commit_pause(*turn.pass);
  hold_on_host(target, true);
  publish(Journal::Kind::kPause, turn.moved);
}

void Pauses::restore(Turn& turn, const PauseTarget& target) {
  const DeviceLock lock(memory_.driver.mutex);
  if (!paused_.is_open() && paused_.plan_resume(target).runs.empty()) return;
  const DevicePass& pass = turn.pass.emplace(demand_pass("resume"));
  paused_.undo(pass);
  paused_.forget_freed(pass, false);

  Bytes missing = 0;
  const auto try_once = [&]() TALLY_REQUIRES(device_lock) {
    absl::Cleanup if_it_fails = [&]() TALLY_REQUIRES(device_lock) { try_to_undo(pass); };
    paused_.undo(pass);  // in case that has failed after the last try
    ResumePlan plan = paused_.plan_resume(target);
    missing = plan.missing;
    paused_.restore(pass, std::move(plan));
    std::move(if_it_fails).Cancel();
  };
  bool flushed = false;
  const auto fits = [&]() TALLY_REQUIRES(device_lock) { return !runs_out(try_once); };
  if (!with_room(try_once, flushed) && !tenancy_.ask_neighbours(missing, fits)) {
    throw_out_of_memory(memory_, tenancy_, missing);
  }
}

Bytes Pauses::commit_resume(const Turn& turn, const PauseTarget& target) noexcept {
  const DeviceLock lock(memory_.driver.mutex);
  hold_on_host(target, false);
  if (!turn.pass) return 0;
  const Bytes moved = paused_.commit_resume(*turn.pass);
  publish(Journal::Kind::kResume, moved);
  return moved;
}

bool Pauses::undo(const Turn& turn) noexcept {
  const DeviceLock lock(memory_.driver.mutex);
  if (!turn.pass || try_to_undo(*turn.pass)) return true;
  return try_to_undo(*turn.pass);
}

Bytes Pauses::bring_back(std::uint64_t peers) {
  const Turn turn = take_turn();
  const DeviceLock lock(memory_.driver.mutex);
  if (host_pages.reservations().empty() && !memory_.heap.has_stale_host_pages()) return 0;
  if (memory_.tally().overflowed == 0 && streams_.captures.any_found()) return 0;
  const DevicePass pass = demand_pass("bring blocks back");

  Bytes moved = host_pages.finish_move(pass);
  reclaimer_.finish_returns();
  const std::vector<Address> bases = host_pages.reservations();
  streams_.fences.synchronize(pass, peers);
  bool flushed = false;
  for (const Address base : bases) {
    const auto step = [&]() TALLY_REQUIRES(device_lock) {
      moved += host_pages.bring_back(pass, base);
    };
    if (!with_room(step, flushed)) break;
  }
  const MappingLock mapping(memory_.driver.mapping.lock_in_order());
  drop_empty_host_extents(memory_);
  memory_.journal.note_pause(Journal::Kind::kBringBack, moved);
  return moved;
}

void Pauses::forget_freed() {
  DeviceDriver& driver = memory_.driver;
  const std::unique_lock turn(turn_, std::try_to_lock);
  const DeviceLock lock(driver.mutex);
  if (!turn || driver.forked() || !paused_.may_have_any()) return;
  const std::optional<DevicePass> pass = driver.gate().to_stop(driver.backend, Gate::kAnyDevice);
  if (pass && try_to_undo(*pass)) paused_.forget_freed(*pass, true);
}

DevicePass Pauses::demand_pass(std::string_view action) {
  streams_.table.discover();
  DevicePass pass = memory_.driver.backend.demand_pass(Gate::kAnyDevice, action);
  streams_.review_graphs(memory_.heap);
  return pass;
}

bool Pauses::with_room(absl::FunctionRef<void()> step, bool& flushed) {
  for (tenancy_.glance(); runs_out(step); reclaimer_.flush()) {
    if (std::exchange(flushed, true)) return false;
  }
  return true;
}

bool Pauses::try_to_undo(const DevicePass& pass) noexcept {
  return attempt([&]() TALLY_REQUIRES(device_lock) { paused_.undo(pass); });
}

// Another process opens all the pages of a block, and with them parts of its neighbours.
void Pauses::refuse_if_shared(const PausePlan& plan) {
  const auto refuse = [this](std::string_view what) {
    throw Error(Errc::kInvalidArgument, "cannot pause: another process has memory ", what,
                " open on ", to_string(memory_.driver.device),
                ", and would keep its old pages. Have that process drop the shared tensors first");
  };
  for (const auto& [address, name] : plan.objects) {
    const Address end = memory_.heap.range_at(address)->end();
    if (exports_.is_open_elsewhere({address, address + 1}) &&
        exports_.is_open_elsewhere({end - 1, end})) {
      refuse(concat("of ", printable(name)));
    }
  }
  for (const PausePlan::Slice& slice : plan.slices) {
    if (!slice.goes || !exports_.is_open_elsewhere(slice)) continue;
    const Region own = memory_.heap.range_at(slice.from)->extent->region;
    refuse(own != nullptr ? concat("of the region ", quote(*own)) : "outside the regions");
  }
}

void Pauses::hold_on_host(const PauseTarget& target, bool held) noexcept {
  for (auto& [base, extent] : memory_.heap.extents) {
    if (extent.on_host && target.covers(extent.region)) extent.held_on_host = held;
  }
  for (const PauseTarget::Object& object : target.objects) {
    for (const Address address : object.blocks) {
      const Range* const block = memory_.heap.range_at(address);
      if (block != nullptr && block->extent->on_host) block->extent->held_on_host = held;
    }
  }
}

void Pauses::publish(Journal::Kind kind, Bytes moved) noexcept {
  memory_.journal.note_pause(kind, moved);
  attempt([this]()
              TALLY_REQUIRES(device_lock) { memory_.journal.note_paused_names(paused_.names()); });
}

}  // namespace tally
