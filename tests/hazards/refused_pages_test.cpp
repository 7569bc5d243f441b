// H25 in docs/testing.md: under WSL2, set-access returns "not ready" when memory is short.
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

using RefusedPages = OnCuda;

TEST_P(RefusedPages, TheCacheIsFlushedAndPagesAreTriedAgain) {
  start("moves=off", {.most_resident = 4 * kBlock});
  const Address cached = use(2 * kBlock);
  use(kBlock);
  allocator->deallocate(cached);
  use(3 * kBlock);
  EXPECT_EQ(stand_in::held_bytes(0), 4 * kBlock);
  EXPECT_EQ(stand_in::outstanding().segments, 0);
}

TEST_P(RefusedPages, SegmentsServeInsteadAndThatIsSaidOnce) {
  start("", {.most_resident = kBlock});
  testing::internal::CaptureStderr();
  const std::array blocks{use(kBlock), use(kBlock), use(kBlock)};
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("tallyalloc: cuda:0 gets no more pages .*600[^\n]*\n"));
  EXPECT_EQ(stand_in::outstanding().segments, 2);
  for (const Address block : blocks) allocator->deallocate(block);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(RefusedPages, AtLastItIsOutOfMemoryWithTheDriversAnswer) {
  start("", {.memory = 4 * kBlock, .most_resident = kBlock});
  use(kBlock);
  stand_in::fail_call("cuMemAlloc", 1, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_THAT([&] { use(2 * kBlock); },
              fails_with(Errc::kOutOfMemory, "The driver refused pages: cuMemSetAccess"));
  EXPECT_EQ(stand_in::held_bytes(0), kBlock);
}

TEST_P(RefusedPages, AtTheTrialMeanSegmentsFromTheStart) {
  start("", {.most_resident = 0});
  EXPECT_THAT(allocator->device(kCuda0).views.mode().text(),
              testing::StartsWith("segments: the driver refuses"));
  EXPECT_NE(use(kBlock), 0);
}

INSTANTIATE_TEST_SUITE_P(Only, RefusedPages, testing::Values("pages"),
                         [](const auto& it) { return std::string(it.param); });

}  // namespace
}  // namespace tally::test
