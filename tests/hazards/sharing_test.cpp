// Memory that others know of. The numbers are those of the table in docs/testing.md.
#include <sys/resource.h>

#include <latch>
#include <set>

#include "allocator/peers.h"
#include "tests/support/cuda_fixture.h"
#include "tests/support/scoped_limit.h"

namespace tally::test {
namespace {

class Shared : public OnCuda {
 protected:
  static std::vector<stand_in::Physical> bytes_behind(Address block, Bytes size) {
    std::vector<stand_in::Physical> found;
    for (Address at = block; at < block + size; at += kMiB) {
      found.push_back(stand_in::physical(at).value_or(stand_in::Physical{}));
    }
    return found;
  }

  /// Leaves holes that only moves can make use of, and then releases.
  void churn() {
    std::array<Address, 6> blocks{};
    for (Address& block : blocks) block = use(kBlock);
    for (std::size_t i = 0; i < blocks.size(); i += 2) allocator->deallocate(blocks[i]);
    const std::uint64_t moved = tally().pages_moved;
    use_and_free(5 * kBlock);
    EXPECT_EQ(tally().pages_moved > moved, pages());
    for (std::size_t i = 1; i < blocks.size(); i += 2) allocator->deallocate(blocks[i]);
    allocator->release();
  }

  /// This process stands for the receiver.
  Address import(const PageRun& run, Bytes size) {
    return allocator->device(kCuda0).imports.open_pages("key", size, [&](const PageSink& sink) {
      allocator->device(run.device).exports.supply(run, sink);
    });
  }
};

// H14
TEST_P(Shared, ALegacyHandleNeedsSegmentsAndPagesSaySo) {
  start();
  use(1000);
  const Address block = use(1000);
  if (pages()) {
    EXPECT_THAT([&] { allocator->segment_of(block); },
                fails_with(Errc::kInvalidArgument, "set mode=segments"));
    return;
  }
  const Address base = allocator->segment_of(block).base;
  CUipcMemHandle handle{};
  ok(cuIpcGetMemHandle(&handle, base));
  const Export shared = export_block(*allocator, block + 10);
  EXPECT_EQ(shared.segment, std::string(handle.reserved, sizeof handle.reserved));
  EXPECT_EQ(std::pair(block - base, shared.offset), std::pair(1024UL, 1034UL));
}

// H15. A registration such as NCCL's tells the allocator nothing, so being live has to suffice.
TEST_P(Shared, ALiveBlockKeepsItsPagesAndSegmentsGiveItOneAllocation) {
  constexpr Bytes kSize = 6 * kMiB;
  start();
  const Address neighbour = use(kBlock);
  const Address block = use(kSize);
  allocator->deallocate(neighbour);
  const auto before = bytes_behind(block, kSize);
  std::set<std::uint64_t> allocations;
  for (const stand_in::Physical& it : before) allocations.insert(it.allocation);
  EXPECT_EQ(allocations.size(), pages() ? 3 : 1);
  churn();
  EXPECT_EQ(bytes_behind(block, kSize), before);
  allocator->deallocate(block);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TALLY_IN_EACH_MODE(Shared);

using SharedPages = Shared;

TEST_P(SharedPages, AnImportThatFailedToCloseIsNotHandedOutAgain) {
  for (const char* call : {"cuMemUnmap", "cuMemRelease", "cuMemAddressFree"}) {
    SCOPED_TRACE(call);
    start();
    const Address block = use(kBlock);
    const PageRun run = export_block(*allocator, block).pages;
    import(run, run.size);
    stand_in::fail_call(call, call == std::string_view("cuMemUnmap") ? 2 : 1, CUDA_ERROR_UNKNOWN);
    allocator->device(kCuda0).imports.remove_user("key");
    EXPECT_FALSE(stand_in::failure_armed());
    EXPECT_EQ(bytes_behind(import(run, run.size), kBlock), bytes_behind(block, kBlock));
    allocator->device(kCuda0).imports.remove_user("key");
    EXPECT_THAT([&] { allocator->device(kCuda0).imports.remove_user("key"); },
                fails_with(Errc::kInvalidArgument, "not open"));
    allocator->deallocate(block);
    stop();
    EXPECT_EQ(stand_in::outstanding(), stand_in::Outstanding{});
  }
}

TEST_P(SharedPages, AnImportThatFailsAndCannotBeUndoneGoesAtTheNextRelease) {
  start();
  const PageRun run = export_block(*allocator, use(kBlock)).pages;
  const stand_in::Outstanding before = stand_in::outstanding();
  stand_in::fail_call("cuMemMap", 3, CUDA_ERROR_UNKNOWN);
  stand_in::fail_call("cuMemUnmap", 1, CUDA_ERROR_UNKNOWN);
  EXPECT_THAT([&] { import(run, run.size); }, fails_with(Errc::kDriver, "cuMemMap"));
  allocator->release();
  const stand_in::Outstanding after = stand_in::outstanding();
  EXPECT_EQ(std::tuple(after.handles, after.mappings, after.reservations),
            std::tuple(before.handles, before.mappings, before.reservations));
}

TEST_P(SharedPages, ASenderThatDoesNotAnswerHoldsUpNoReleaseAndNoOtherImport) {
  start();
  const Address block = use(kBlock);
  const PageRun run = export_block(*allocator, block).pages;
  std::latch waiting(1);
  std::latch answered(1);
  Address late = 0;
  std::jthread receiving = on_thread([&] {
    late = allocator->device(kCuda0).imports.open_pages("key", run.size, [&](const PageSink& sink) {
      waiting.count_down();
      answered.wait();
      allocator->device(run.device).exports.supply(run, sink);
    });
  });
  waiting.wait();
  allocator->release();
  const Address early = import(run, run.size);
  answered.count_down();
  receiving.join();
  EXPECT_EQ(late, early);
  for (int user = 0; user < 2; ++user) allocator->device(kCuda0).imports.remove_user("key");
  allocator->deallocate(block);
  stop();
  EXPECT_EQ(stand_in::outstanding(), stand_in::Outstanding{});
}

TEST_P(SharedPages, AnImportOfTheWrongSizeIsRefused) {
  start();
  const PageRun run = export_block(*allocator, use(kBlock)).pages;
  const stand_in::Outstanding before = stand_in::outstanding();
  for (const Bytes size : {Bytes{0}, kBlock / 2, 2 * kBlock, kUnlimited}) {
    EXPECT_THAT([&] { import(run, size); }, fails_with(Errc::kInvalidArgument, "shared")) << size;
  }
  EXPECT_EQ(stand_in::outstanding(), before);
}

TEST_P(SharedPages, AnExportWithNoDescriptorLeftNamesThatCause) {
  start();
  const Address block = use(kBlock);
  const PageRun run = export_block(*allocator, block).pages;
  {
    const ScopedLimit no_files(RLIMIT_NOFILE, 0);
    const auto names_the_cause = fails_with(Errc::kDriver, "too many open files");
    EXPECT_THAT([&] { export_block(*allocator, block); }, names_the_cause);
    EXPECT_THAT([&] { import(run, run.size); }, names_the_cause);
  }
  EXPECT_EQ(bytes_behind(import(run, run.size), kBlock), bytes_behind(block, kBlock));
  allocator->device(kCuda0).imports.remove_user("key");
}

INSTANTIATE_TEST_SUITE_P(Only, SharedPages, testing::Values("pages"),
                         [](const auto& it) { return std::string(it.param); });

}  // namespace
}  // namespace tally::test
