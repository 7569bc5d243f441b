// Drivers that fail or lack something. The numbers are those of the table in docs/testing.md.
#include "tests/support/cuda_fixture.h"

#include "base/attempt.h"

namespace tally::test {
namespace {

using testing::HasSubstr;

class DriverFailure : public OnCuda {
 protected:
  void expect_everything_returns() {
    allocator->release();
    EXPECT_EQ(tally().reserved, 0);
    stop();
    EXPECT_EQ(stand_in::outstanding(), stand_in::Outstanding{});
  }
};

// H10
TEST_P(DriverFailure, AtAnyCallOfAMissRollsBackInFull) {
  int failures = 0;
  for (const char* call : {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemAlloc"}) {
    for (int k = 1;; ++k) {
      SCOPED_TRACE(concat(call, " number ", k));
      start();
      // A miss that moves some pages and creates others.
      const std::array blocks{use(kBlock), use(kBlock), use(kBlock), use(3 * kMiB)};
      stand_in::launch_fill(nullptr, blocks[1], kBlock, 9);
      allocator->deallocate(blocks[0]);
      allocator->deallocate(blocks[2]);
      const Tally before = tally();
      stand_in::Outstanding outstanding = stand_in::outstanding();
      outstanding.segments += pages() ? 1 : 0;  // the word that the first move fills
      stand_in::fail_call(call, k, CUDA_ERROR_UNKNOWN);
      Address large = 0;
      const bool failed = !attempt([&] { large = use(3 * kBlock); });
      ASSERT_EQ(failed, !stand_in::failure_armed());
      stand_in::clear_failures();
      if (!failed) break;
      ++failures;
      EXPECT_EQ(tally(), before);
      EXPECT_EQ(stand_in::outstanding(), outstanding);
      EXPECT_EQ(stand_in::held_bytes(0), before.reserved);

      large = use(3 * kBlock);
      stand_in::launch_check(nullptr, blocks[1], kBlock, 9);
      for (const Address block : {blocks[1], blocks[3], large}) allocator->deallocate(block);
      expect_everything_returns();
    }
  }
  EXPECT_EQ(failures, pages() ? 8 + 24 + 1 : 1) << "new pages, mappings, and the access to them";
}

TEST_P(DriverFailure, AtAnyCallOfAFreeOrAReleaseLosesNothing) {
  for (const char* call : {"cuMemUnmap", "cuMemRelease", "cuMemAddressFree", "cuMemFree",
                           "cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventSynchronize",
                           "cuStreamQuery", "cuStreamIsCapturing", "cuStreamGetId"}) {
    for (int k = 1, reached = 1; reached; ++k) {
      SCOPED_TRACE(concat(call, " number ", k));
      start();
      const Stream side = new_stream();
      const std::array blocks{use(kBlock), use(kBlock, side)};
      stand_in::fail_call(call, k, CUDA_ERROR_UNKNOWN);
      for (const Address block : blocks) allocator->deallocate(block);
      attempt([&] { allocator->release(); });
      reached = !stand_in::failure_armed();
      stand_in::clear_failures();
      EXPECT_EQ(tally().reserved, held_by_cache());
      use_and_free(512, side);
      expect_everything_returns();
    }
  }
}

// H11
TEST_P(DriverFailure, PagesThatDoNotWorkAsAdvertisedFallBackStepByStep) {
  for (const auto& [config, choice] :
       {std::pair(stand_in::Config{.rdma_access_fails = true},
                  "pages: set by mode=pages; pages are not usable for RDMA: cuMemSetAccess"),
        std::pair(stand_in::Config{.access_fails = true},
                  "segments: virtual memory does not work: cuMemSetAccess"),
        std::pair(stand_in::Config{.virtual_memory = false},
                  "segments: the device has no virtual memory")}) {
    start("", config);
    use_and_free(kBlock);
    EXPECT_THAT(allocator->device(kCuda0).views.mode().text(),
                HasSubstr(pages() ? choice : "set by mode=segments"));
    expect_everything_returns();
  }
}

// H12
TEST_P(DriverFailure, OfALargeReservationIsMadeUpForByASmallerOneOrASegment) {
  start("", {.largest_reservation = 32 * kMiB});
  const Address fits = use(20 * kMiB);
  EXPECT_EQ(stand_in::outstanding().segments, pages() ? 0 : 1);
  const Address does_not = use(100 * kMiB);
  EXPECT_EQ(stand_in::outstanding().segments, pages() ? 1 : 2);
  allocator->deallocate(fits);
  allocator->deallocate(does_not);
  expect_everything_returns();
}

TEST_P(DriverFailure, ThatEndsTheContextIsNeverTakenForOutOfMemory) {
  start();
  const Address block = use(kBlock);
  stand_in::poison(CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT([&] { use(kBlock); }, fails_with(Errc::kDriver, "700"));
  const std::uint64_t calls = stand_in::total_calls();
  allocator->deallocate(block);
  EXPECT_THAT([&] { use(2 * kBlock); }, fails_with(Errc::kDriver, "700"));
  EXPECT_EQ(stand_in::total_calls(), calls);
  EXPECT_EQ(tally().out_of_memory_errors, 0);
}

TEST_P(DriverFailure, MemoryThatAnotherProgramHoldsIsOutOfMemoryAfterAFlush) {
  start("", {.memory = 64 * kMiB});
  CUdeviceptr theirs = 0;
  ok(cuMemAlloc(&theirs, 40 * kMiB));
  use_and_free(kBlock);
  EXPECT_THAT([&] { use(30 * kMiB); }, fails_with(Errc::kOutOfMemory, "24.00 MiB is free"));
  EXPECT_NE(use(24 * kMiB), 0);
}

TEST_P(DriverFailure, AnUnusualGranularityIsObeyed) {
  for (const Bytes granularity : {64 * kKiB, 8 * kMiB}) {
    start("", {.granularity = granularity});
    const std::array blocks{use(100), use(9 * kMiB), use(kMiB)};
    allocator->deallocate(blocks[1]);
    use_and_free(30 * kMiB);
    allocator->deallocate(blocks[0]);
    allocator->deallocate(blocks[2]);
    expect_everything_returns();
  }
}

TALLY_IN_EACH_MODE(DriverFailure);

}  // namespace
}  // namespace tally::test
