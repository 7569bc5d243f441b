// The steps that pause, resume and bring back.
#include <gtest/gtest.h>

#include "tests/model/job.h"

namespace tally::test {

Region Job::random_region() {
  return options_.mode == "pages" && chance(0.3) ? &regions_[below(regions_.size())] : nullptr;
}

// These wait for whole devices, so a capture has to be one that the allocator knows of.
void Job::relocate() {
  if (capture_) {
    if (!capture_->announced) return;
    EXPECT_EQ(failure_of([this] { allocator().pause(random_region(), true); }, {Errc::kCapturing}),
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

void Job::pause() {
  const Region region = options_.mode == "pages" && chance(0.8) ? &regions_[below(2)] : nullptr;
  const bool keep = chance(0.8);
  std::vector<Placement> before;
  before.reserve(blocks_.size());
  for (const Block& it : blocks_) before.push_back(*allocator_->locate(it.address));
  if (shared_ && shared_->users == 0) shared_.reset();  // A pause ends its handle.

  any_paused_ = true;
  const auto failure = failure_of([&] { allocator().pause(region, keep); },
                                  {Errc::kInvalidArgument, Errc::kOutOfMemory, Errc::kCapturing});
  if (failure == Errc::kInvalidArgument) ++coverage_["pauses refused for an import"];
  note_places();
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    Block& block = blocks_[i];
    if (!before[i].paged || before[i].block.place != Place::kDevice) continue;
    const bool meant = region == nullptr || block.region == region;
    if ((meant || block.paused) && !keep) block.pattern.reset();
    if (failure || !meant) continue;
    EXPECT_TRUE(block.paused);
    EXPECT_FALSE(witness_->any_mapped(block.address, block.size));
    ++coverage_["blocks paused"];
  }
}

void Job::resume() {
  const Region region = random_region();
  if (chance(0.2)) change_limit();
  const auto failure =
      failure_of([&] { allocator().resume(region); }, {Errc::kOutOfMemory, Errc::kCapturing});
  if (failure == Errc::kOutOfMemory) ++coverage_["resumes that did not fit"];
  note_places();
  if (failure) return;
  for (const Block& block : blocks_) {
    EXPECT_FALSE(block.paused && (region == nullptr || block.region == region));
    if (can_read(block, block.stream)) visit_pattern(block, block.stream, &Rig::check);
  }
  if (region != nullptr) return;
  any_paused_ = false;
  witness_->expect_all_mapped();
}

// After a failure, no block may be used until the call has worked.
void Job::bring_back() {
  Bytes moved = 0;
  while (failure_of([&] { moved = allocator().bring_back(); }, {Errc::kCapturing}) ==
         Errc::kDriver) {
    witness_->failing = false;
  }
  if (moved > 0) ++coverage_["blocks brought back"];
}

}  // namespace tally::test
