// The steps that pause, resume and bring back.
#include <gtest/gtest.h>

#include "allocator/pausing.h"
#include "tests/model/job.h"

namespace tally::test {

Region Job::random_region() {
  return options_.mode == "pages" && chance(0.3) ? &regions_[below(regions_.size())] : nullptr;
}

// These wait for whole devices, so a capture has to be one that the allocator knows of.
void Job::relocate() {
  if (capture_) {
    if (!capture_->announced) return;
    EXPECT_EQ(failure_of([this] { tally::pause(allocator(), random_region(), true); },
                         {Errc::kCapturing}),
              Errc::kCapturing);
    return;
  }
  witness_->relocating = true;
  const absl::Cleanup end = [this] { witness_->relocating = false; };
  if (chance(0.3)) return bring_back();
  any_paused_&& chance(0.8) ? resume() : pause();
}

void Job::note_places() {
  for (Block& block : blocks_) {
    block.paused = allocator_->locate(block.address)->block.place == Place::kPaused;
  }
}

PauseTarget Job::some_blocks() {
  PauseTarget target;
  std::vector<Address>& chosen = target.objects.emplace_back().blocks;
  for (const Block& it : blocks_) {
    if (chance(0.5)) chosen.push_back(it.address);
  }
  return target;
}

bool Job::is_meant(const PauseTarget& target, const Block& block) {
  return target.covers(block.region) ||
         (!target.objects.empty() &&
          std::ranges::count(target.objects[0].blocks, block.address) > 0);
}

void Job::pause() {
  const Region region = options_.mode == "pages" && chance(0.8) ? &regions_[below(2)] : nullptr;
  const bool keep = chance(0.8);
  const PauseTarget target = chance(0.4) ? some_blocks() : PauseTarget(region);
  std::vector<Placement> before;
  before.reserve(blocks_.size());
  for (const Block& it : blocks_) before.push_back(*allocator_->locate(it.address));
  if (shared_ && shared_->users == 0) shared_.reset();  // A pause ends its handle.

  any_paused_ = true;
  const auto failure = failure_of([&] { tally::pause(allocator(), target, keep); },
                                  {Errc::kInvalidArgument, Errc::kOutOfMemory, Errc::kCapturing});
  if (failure == Errc::kInvalidArgument) ++coverage_["pauses refused for an import"];
  note_places();
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    Block& block = blocks_[i];
    if (!before[i].paged || before[i].block.place != Place::kDevice) continue;
    const bool meant = is_meant(target, block);
    // Only a driver that fails in the undoing too leaves anything paused.
    if (failure != Errc::kDriver) {
      EXPECT_EQ(block.paused, meant && !failure);
    }
    if (failure || !meant) continue;
    if (!keep && block.size > kMiB) block.pattern.reset();
    // The CPU unmaps once the pause is certain, and then keeps a page that it cannot unmap.
    if (target.objects.empty() && (block.device != kHost || !witness_->failing)) {
      EXPECT_FALSE(witness_->any_mapped(block.address, block.size));
    }
    ++coverage_[target.objects.empty() ? "blocks paused" : "blocks paused by name"];
  }
}

void Job::resume() {
  const PauseTarget target = chance(0.3) ? some_blocks() : PauseTarget(random_region());
  if (chance(0.2)) change_limit();
  const auto failure = failure_of([&] { tally::resume(allocator(), target); },
                                  {Errc::kOutOfMemory, Errc::kCapturing});
  if (failure == Errc::kOutOfMemory) ++coverage_["resumes that did not fit"];
  note_places();
  if (failure) return;
  for (const Block& block : blocks_) {
    EXPECT_FALSE(block.paused && is_meant(target, block));
    if (can_read(block, block.stream)) visit_pattern(block, block.stream, &Rig::check);
  }
  if (!target.all) return;
  any_paused_ = false;
  witness_->expect_all_mapped();
}

// After a failure, no block may be used until the call has worked.
void Job::bring_back() {
  Bytes moved = 0;
  while (failure_of([&] { moved = tally::bring_back(allocator()); }, {Errc::kCapturing}) ==
         Errc::kDriver) {
    witness_->failing = false;
  }
  if (moved > 0) ++coverage_["blocks brought back"];
}

}  // namespace tally::test
