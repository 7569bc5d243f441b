#include <random>

#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;
using Release = OnSim;

TEST_F(Release, StrictRunsOnceAtEachCrossingAndLeavesNoWholePageIdle) {
  start("release_threshold=4GiB");
  std::mt19937_64 random(7);
  std::vector<std::pair<Address, Bytes>> live;
  Bytes freed = 0;
  std::uint64_t crossings = 0;
  for (int step = 0; step < 3000; ++step) {
    if (live.size() < 8 || random() % 2 == 0) {
      const Bytes size = 1 + random() % (256 * kMiB);
      live.emplace_back(use(size, Stream{random() % 3}), size);
      continue;
    }
    std::swap(live[random() % live.size()], live.back());
    const auto [block, size] = live.back();
    live.pop_back();
    const Bytes before = held();
    allocator->deallocate(block);
    freed += size;
    if (freed >= 4 * kGiB) {
      freed = 0;
      ++crossings;
      // A page is at most 16 MiB here, and a live block pins at most one at each end.
      EXPECT_TRUE(size < 32 * kMiB || held() < before);
      EXPECT_LE(held(), tally().allocated + live.size() * 32 * kMiB);
    } else {
      EXPECT_EQ(held(), before);
    }
    ASSERT_EQ(tally().releases, crossings);
    ASSERT_EQ(tally().freed_since_release, freed);
  }
  EXPECT_GT(crossings, 30);
}

TEST_F(Release, ACacheLimitReturnsTheRestWithoutWaiting) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(std::string("cache_limit=64MiB,") + mode);
    std::vector<Address> blocks(8);
    for (Address& block : blocks) block = use(32 * kMiB);
    allocator->deallocate(blocks[0]);
    EXPECT_EQ(held(), 256 * kMiB);
    for (std::size_t i = 1; i < 6; ++i) allocator->deallocate(blocks[i]);
    EXPECT_EQ(held(), 256 * kMiB) << "the work is unfinished";
    sim->finish_all();
    allocator->deallocate(blocks[6]);
    EXPECT_EQ(held(), 96 * kMiB);
    EXPECT_EQ(waited(), 0ns);
    EXPECT_EQ(tally().releases, 0);
  }
}

TEST_F(Release, ALimitThatFallsInsideAPageOrASegmentTakesAllOfIt) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    for (const std::string key : {"cache_limit=", "limit="}) {
      start(mode);
      use_and_free(6 * kMiB);
      sim->finish_all();
      allocator->configuration.change(key + std::to_string(6 * kMiB - 1));
      allocator->deallocate(allocator->allocate({kMiB, kGpu}));
      EXPECT_LT(held(), 6 * kMiB) << mode << ", " << key;
    }
  }
}

TEST_F(Release, ACacheLimitOfNothingReturnsThePageOfTheLastSmallBlock) {
  start("cache_limit=0");
  const Address first = allocator->allocate({5, kGpu});
  allocator->deallocate(allocator->allocate({5, kGpu}));
  EXPECT_EQ(held(), 2 * kMiB);
  allocator->deallocate(first);
  EXPECT_EQ(held(), 0);
}

TEST_F(Release, MemoryReservedAheadServesRequestsAndOutlastsTheAdaptivePolicy) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(std::string("release_threshold=1GiB,release_policy=adaptive,") + mode);
    allocator->device(kGpu).reserve(4 * kGiB, kSide);
    EXPECT_EQ(held(), 4 * kGiB);
    EXPECT_EQ(tally().allocations + tally().peak_allocated, 0);
    use_and_free(4 * kGiB, kSide);
    for (int second = 0; second < 100; ++second) {
      use_and_free(600 * kMiB, kSide);
      sim->finish_all();
      sim->sleep(1s);
    }
    EXPECT_EQ(tally().peak_reserved, 4 * kGiB);
    EXPECT_EQ(tally().returned_ever, 0);
    allocator->release();
    EXPECT_EQ(held(), 0);
    EXPECT_THROW(allocator->device(kGpu).reserve(kUnlimited), OutOfMemory);
  }
}

TEST_F(Release, AReserveThatRoundsUpToALargeSizeServesItsRequest) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(mode);
    allocator->device(kGpu).reserve(512 * kKiB - 1);
    use(512 * kKiB - 1);
    EXPECT_EQ(held(), 2 * kMiB) << mode;
    EXPECT_EQ(tally().pages_moved, 0);
  }
}

TEST_F(Release, AnAdaptiveOneThatIsStillUnderWaySparesALaterReserve) {
  start("release_threshold=1GiB,release_policy=adaptive", {.work_time = 1h});
  const Address pending = use(8 * kMiB);
  allocator->record_stream(pending, kThird);
  sim->queue_work(0, kThird);
  allocator->deallocate(pending);
  use_and_free(2 * kGiB);
  for (int second = 0; second < 100; ++second) {
    use_and_free(64 * kMiB);
    sim->sleep(1s);
  }
  ASSERT_GT(tally().releases, 0);
  allocator->device(kGpu).reserve(4 * kGiB);
  for (int call = 0; call < 200; ++call) {
    sim->finish_all();
    use_and_free(512);
  }
  EXPECT_GE(held(), 4 * kGiB);
}

TEST_F(Release, StrictReturnsEverythingIdleInsideTheFree) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(std::string("release_threshold=30MiB,") + mode);
    use_and_free(18 * kMiB, kSide);
    const Address block = use(12 * kMiB);
    allocator->record_stream(block, kThird);
    sim->queue_work(0, kThird);
    allocator->deallocate(block);
    EXPECT_EQ(held(), 0) << mode;
    EXPECT_EQ(tally().returned_ever, 30 * kMiB);
  }
}

TEST_F(Release, StrictWaitsOnlySoLongAndTheRestGoesBackAtALaterCall) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(std::string("release_threshold=10MiB,") + mode, {.work_time = 1h});
    const Address small = use(512);
    use_and_free(10 * kMiB);
    EXPECT_LE(waited(), 501ms);
    EXPECT_EQ(held(), 12 * kMiB);
    sim->finish_all();
    allocator->deallocate(small);
    EXPECT_EQ(held(), 2 * kMiB) << mode;
    EXPECT_EQ(tally().releases, 1);
  }
}

TEST_F(Release, AMissTakesBackMemoryThatIsStillOnItsWayOut) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(std::string("release_threshold=10MiB,") + mode, {.work_time = 1h});
    const Address block = use_and_free(10 * kMiB);
    EXPECT_EQ(use(8 * kMiB), block);
    EXPECT_EQ(held(), 10 * kMiB) << mode;
  }
}

TEST_F(Release, AutoIsAThirdOfTheGpuAndNeverAppliesToTheHost) {
  start("release_policy=strict", {.memory = 300 * kMiB});
  use_and_free(100 * kMiB - 1);
  allocator->deallocate(allocator->allocate({200 * kMiB, kPinnedHost}));
  EXPECT_EQ(tally().releases, 0);
  use_and_free(1);
  EXPECT_EQ(tally().releases, 1);
}

TEST_F(Release, AdaptiveKeepsASteadyJobsCache) {
  for (Nanos now{}; now < 5min; now += 100ms) {
    sim->set_time(now);
    use_and_free(10 * kGiB);
  }
  EXPECT_EQ(tally().releases, 0);
  EXPECT_EQ(tally().releases_skipped, 1000);
}

TEST_F(Release, AdaptiveReturnsWhatAShrunkJobNoLongerNeedsWithoutWaiting) {
  for (const Bytes piece : {40 * kGiB, kGiB, 40 * kMiB}) {
    start("");
    std::vector<Address> blocks;
    while (blocks.size() < 40 * kGiB / piece) blocks.push_back(use(piece));
    for (const Address block : blocks) allocator->deallocate(block);
    for (Nanos now{}; now < 1min; now += 100ms) {
      sim->set_time(now);
      use_and_free(kGiB);
    }
    EXPECT_LE(held(), kGiB + kGiB / 10);
    EXPECT_GE(held(), kGiB);
    EXPECT_EQ(waited(), Nanos{});
  }
}

TEST_F(Release, AdaptiveAlsoServesAJobThatNeverCrossesTheThresholdAgain) {
  use_and_free(40 * kGiB);
  for (Nanos now{}; now < 1min; now += 100ms) {
    sim->set_time(now);
    use_and_free(kMiB);
  }
  EXPECT_LE(held(), 32 * kMiB);
}

TEST_F(Release, AdaptiveFreesNoSegmentAsThatWouldWaitForStreamsThatItDoesNotKnow) {
  start("mode=segments");
  const Address large = use(40 * kGiB);
  use_and_free(kGiB);
  allocator->deallocate(large);
  for (Nanos now{}; now < 1min; now += 50ms) {
    sim->set_time(now);
    use_and_free(kGiB);
  }
  EXPECT_EQ(held(), 41 * kGiB);
  for (int i = 0; i < 64; ++i) {
    sim->finish_all();
    use_and_free(kGiB);
  }
  EXPECT_EQ(held(), 41 * kGiB);
  EXPECT_EQ(waited(), Nanos{});
}

// H21
TEST_F(Release, ReallyReturnsMemoryWhereReleasedPagesStayWithTheirAddressRange) {
  const SimOptions hip{.pages_outlive_release = true};
  start("", hip);
  use(12 * kMiB);
  use_and_free(64 * kMiB);
  allocator->release();
  EXPECT_EQ(held(), 12 * kMiB);
  EXPECT_THAT(allocator->device(kGpu).views.mode().text(),
              testing::HasSubstr("segments: the driver keeps"));

  start("mode=pages", hip);
  use_and_free(64 * kMiB);
  allocator->release();
  EXPECT_EQ(held(), 0);
}

TEST_F(Release, LogPrintsTheSummaryAtEachRelease) {
  start("log=1,release_threshold=4MiB");
  testing::internal::CaptureStderr();
  use_and_free(4 * kMiB);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::ContainsRegex("cuda:0 uses pages.*\ncuda:0 .* 4.00 MiB +1\nall cuda "));
  allocator->configuration.change("log=0");
}

}  // namespace
}  // namespace tally::test
