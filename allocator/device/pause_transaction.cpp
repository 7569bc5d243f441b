#include "allocator/device/pause_transaction.h"

#include <absl/cleanup/cleanup.h>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {

PauseTransaction::PauseTransaction(DeviceCache& cache, const PauseTarget& target)
    : cache_(cache), target_(target) {
  const DeviceLock lock(cache_.mutex_);
  cache_.refuse_if_forked();
  turn_.emplace(cache_);
}

PauseTransaction::~PauseTransaction() {
  const DeviceLock lock(cache_.mutex_);
  turn_.reset();
}

void PauseTransaction::stop_captures(std::string_view action) {
  pass_.emplace(cache_.demand_pass(action));
  cache_.paused_.undo(*pass_);
}

void PauseTransaction::prepare_pause(const Keeping& keeping, PauseOutcome& outcome) {
  const DeviceLock lock(cache_.mutex_);
  stop_captures("pause");
  // A page that has moved keeps its memory for as long as its old address is mapped.
  const bool only_regions = !target_.all && target_.objects.empty();
  only_regions ? cache_.reclaimer_.finish_returns() : cache_.reclaimer_.flush(Cause::kSetting);
  {
    const MappingLock mapping(cache_.mapping_mutex_.lock_in_order());
    PausePlan plan =
        plan_pause(cache_.heap_, cache_.pager_.table(), cache_.graph_memory_, target_, keeping);
    refuse_if_shared(plan);
    outcome.add(device(), cache_.mode_, cache_.heap_, plan);
    takes_any_ = !plan.slices.empty();
    moved_ = cache_.paused_.begin_pause(std::move(plan));
  }
  outcome.count_moved(moved_);
  cache_.paused_.make_room();
}

// Another process opens all the pages of a block, and with them parts of its neighbours.
void PauseTransaction::refuse_if_shared(const PausePlan& plan) {
  const auto refuse = [this](std::string_view what) {
    throw Error(
        Errc::kInvalidArgument,
        concat("cannot pause: another process has memory ", what, " open on ", to_string(device()),
               ", and would keep its old pages. Have that process drop the shared tensors first"));
  };
  const Exports& exports = cache_.exports_;
  for (const auto& [address, name] : plan.objects) {
    const Address end = cache_.heap_.range_at(address)->end();
    if (exports.is_open_elsewhere({address, address + 1}) &&
        exports.is_open_elsewhere({end - 1, end})) {
      refuse(concat("of ", printable(name)));
    }
  }
  for (const PausePlan::Slice& slice : plan.slices) {
    if (!slice.goes || !exports.is_open_elsewhere(slice)) continue;
    const Region own = cache_.heap_.range_at(slice.from)->extent->region;
    refuse(own != nullptr ? concat("of the region ", quote(*own)) : "outside the regions");
  }
}

void PauseTransaction::evict(std::uint64_t peers) {
  const DeviceLock lock(cache_.mutex_);
  if (takes_any_) cache_.fences_.synchronize(*pass_, peers);
  cache_.paused_.evict(*pass_);
}

void PauseTransaction::commit_pause(bool keeps_all) noexcept {
  const DeviceLock lock(cache_.mutex_);
  cache_.paused_.commit_pause(*pass_);
  hold_on_host(true);
  publish(keeps_all ? Journal::Kind::kPause : Journal::Kind::kPauseAndDrop, moved_);
}

void PauseTransaction::restore() {
  const DeviceLock lock(cache_.mutex_);
  PausedPages& paused = cache_.paused_;
  if (!paused.is_open() && paused.plan_resume(target_).runs.empty()) return;
  stop_captures("resume");
  paused.prune(*pass_, false);
  Bytes missing = 0;
  const auto try_once = [&]() TALLY_REQUIRES(device_lock) {
    absl::Cleanup undo = [&]() TALLY_REQUIRES(device_lock) {
      attempt([&]() TALLY_REQUIRES(device_lock) { paused.undo(*pass_); });
    };
    paused.undo(*pass_);
    ResumePlan plan = paused.plan_resume(target_);
    missing = plan.missing;
    paused.restore(*pass_, std::move(plan));
    std::move(undo).Cancel();
    return missing;
  };
  bool flushed = false;
  if (!cache_.with_room(try_once, flushed)) cache_.misses_.out_of_memory(missing);
}

Bytes PauseTransaction::commit_resume() noexcept {
  const DeviceLock lock(cache_.mutex_);
  hold_on_host(false);
  if (!pass_) return 0;
  const Bytes moved = cache_.paused_.commit_resume(*pass_);
  publish(Journal::Kind::kResume, moved);
  return moved;
}

bool PauseTransaction::undo() noexcept {
  if (!pass_) return true;
  const DeviceLock lock(cache_.mutex_);
  const auto step = [this]() TALLY_REQUIRES(device_lock) { cache_.paused_.undo(*pass_); };
  if (attempt(step)) return true;
  return attempt(step);
}

void PauseTransaction::hold_on_host(bool held) noexcept {
  for (auto& [base, extent] : cache_.heap_.extents()) {
    if (extent.on_host && target_.covers(extent.region)) extent.held_on_host = held;
  }
  for (const PauseTarget::Object& object : target_.objects) {
    for (const Address address : object.blocks) {
      const Range* const block = cache_.heap_.range_at(address);
      if (block != nullptr && block->extent->on_host) block->extent->held_on_host = held;
    }
  }
}

void PauseTransaction::publish(Journal::Kind kind, Bytes moved) noexcept {
  cache_.journal_.note_pause(kind, moved);
  attempt([this]() TALLY_REQUIRES(device_lock) {
    cache_.journal_.note_paused_names(cache_.paused_.names());
  });
}

}  // namespace tally
