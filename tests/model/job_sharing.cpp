// The steps that export and import blocks. The job is its own receiver.
#include <gtest/gtest.h>

#include <utility>

#include "allocator/peers.h"
#include "base/text.h"
#include "tests/model/job.h"

namespace tally::test {

void Job::share() {
  if (witness_->sharing() == nullptr) return;
  if (shared_ && shared_->users > 0 && chance(0.6)) return drop_import();
  if (!shared_ || (shared_->users == 0 && chance(0.4))) return export_block();
  if (announces_all_ && shared_->handle.segment.empty()) import_block();
}

void Job::export_block() {
  if (blocks_.empty()) return;
  const Block& block = pick(blocks_);
  const bool refused = block.device == kPinnedHost ||
                       allocator_->locate(block.address)->block.place != Place::kDevice;
  Export handle;
  const auto failure = failure_of([&] { handle = tally::export_block(allocator(), block.address); },
                                  {refused ? Errc::kInvalidArgument : Errc::kOutOfMemory});
  EXPECT_TRUE(!refused || failure == Errc::kInvalidArgument);
  if (failure) return;
  shared_ = {block, handle, witness_->physical(block.address, block.size), concat(block.serial)};
  EXPECT_EQ(handle.offset, shared_->physical.front().second);
  EXPECT_EQ(handle.segment.empty(), allocator_->locate(block.address)->paged);
  ++coverage_["exports"];
}

// It gets the very bytes that were exported, whatever has happened since. Only a block that has
// been freed may be refused.
void Job::import_block() {
  Shared& shared = *shared_;
  const PageRun& run = shared.handle.pages;
  const bool live = std::ranges::count(blocks_, shared.block.serial, &Block::serial) > 0;
  Address base = 0;
  const auto supply = [&](const PageSink& sink) {
    allocator().device(run.device).exports.supply(run, sink);
  };
  const auto failure = failure_of(
      [&] {
        base = allocator().device(run.device).imports.open_pages(shared.key, run.size, supply);
      },
      {Errc::kInvalidPointer});
  if (failure == Errc::kInvalidPointer) {
    EXPECT_FALSE(live);
    ++coverage_["imports refused after a free"];
  }
  if (failure) return;
  const Address address = base + shared.handle.offset;
  if (shared.users++ == 0) {
    shared.imported = address;
    witness_->keep(kImport, base, run.size, false);
  }
  EXPECT_EQ(address, shared.imported);
  EXPECT_EQ(witness_->physical(address, shared.block.size), shared.physical);
  ++coverage_["imports"];
  if (live) read_import();
}

// On the block's own stream, so the block's free covers it.
void Job::read_import() {
  Block alias = shared_->block;
  alias.address = shared_->imported;
  if (!can_read(alias, alias.stream)) return;
  // These are the same pages at a second address, as they would be in no real job.
  const auto end_overlap = [&] { witness_->end_overlap(alias.stream.device, alias.stream.handle); };
  end_overlap();
  visit_pattern(alias, alias.stream, &Rig::check);
  end_overlap();
}

void Job::drop_import() {
  if (--shared_->users == 0) witness_->let_go(kImport);
  allocator().device(shared_->block.device).imports.remove_user(shared_->key);
}

}  // namespace tally::test
