// When a block gets pages in host memory, and when it leaves them again.
#include "allocator/pausing.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

class Overflowing : public OnSim {
 protected:
  Overflowing() { start("overflow=512MiB", {.memory = kGiB}); }
  Bytes on_host() const { return sim->meter().on_host; }
};

TEST_F(Overflowing, IsTheLastStepAndInflatesNothing) {
  use(500 * kMiB);
  use_and_free(500 * kMiB, kSide);
  use(520 * kMiB);
  EXPECT_EQ(on_host(), 0) << "a wait for the other stream made room";

  testing::internal::CaptureStderr();
  use(100 * kMiB);
  use(50 * kMiB);
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::MatchesRegex("[^\n]*a block of 100.00 MiB has overflowed[^\n]*holders[^\n]*\n"));
  EXPECT_EQ(tally().overflowed, 150 * kMiB);
  EXPECT_EQ(on_host(), 150 * kMiB);
  EXPECT_EQ(tally().reserved, held());
  EXPECT_EQ(tally().cached(), held() - 1020 * kMiB);
  EXPECT_EQ(tally().out_of_memory_errors, 0);
}

TEST_F(Overflowing, HostPagesGoBackOnceTheWorkOnAFreedBlockHasEnded) {
  use(kGiB);
  const Address spike = use(300 * kMiB);
  allocator->deallocate(spike);
  EXPECT_EQ(on_host(), 300 * kMiB);
  EXPECT_EQ(tally().overflowed, 0);
  const Address next = use(400 * kMiB);
  EXPECT_EQ(on_host(), 400 * kMiB) << "the request waited, and did not fail";
  sim->finish_all();
  allocator->deallocate(next);
  EXPECT_EQ(on_host(), 0);
}

TEST_F(Overflowing, SmallBlocksSharePages) {
  use(kGiB);
  std::vector<Address> blocks(1000);
  for (Address& block : blocks) block = use(4 * kKiB);
  EXPECT_EQ(on_host(), 4 * kMiB);
  sim->finish_all();
  for (const Address block : blocks) allocator->deallocate(block);
  EXPECT_EQ(on_host(), 0);
}

TEST_F(Overflowing, BringBackMovesWhatHasRoomTheSmallestFirst) {
  use(800 * kMiB);
  const Address filler = use(224 * kMiB);
  const Address large = use(300 * kMiB);
  const Address small = use(100 * kMiB);
  EXPECT_EQ(bring_back(*allocator), 0);
  allocator->deallocate(filler);
  EXPECT_EQ(bring_back(*allocator), 100 * kMiB);
  EXPECT_EQ(allocator->locate(small)->block.place, Place::kDevice);
  EXPECT_EQ(allocator->locate(large)->block.place, Place::kOverflowed);
  EXPECT_EQ(std::pair(on_host(), held()), std::pair(300 * kMiB, 900 * kMiB));
  EXPECT_EQ(tally().peak_overflowed, 400 * kMiB);
}

TEST_F(Overflowing, BringBackWithNothingOnTheHostDoesNotWait) {
  use(kMiB);
  EXPECT_EQ(bring_back(*allocator), 0);
  EXPECT_EQ(waited(), Nanos{});
}

TEST_F(Overflowing, TheErrorSaysWhyItWasNotUsed) {
  const auto fails_because = [](const char* words) {
    return fails_with(Errc::kOutOfMemory, words);
  };
  use(kGiB);
  EXPECT_THAT([&] { use(600 * kMiB); }, fails_because("only 512.00 MiB of its 512.00 MiB is left"));
  const PoolId pool = allocator->device(kGpu).pools.create();
  EXPECT_THAT([&] { use(kMiB, kSide, pool); }, fails_because("pools never overflow"));
  EXPECT_THAT([&] { allocator->device(kGpu).reserve(kMiB); }, fails_because("out of memory"));
  allocator->configuration.change("overflow=off");
  EXPECT_THAT([&] { use(kMiB); }, fails_because("With the setting overflow=SIZE"));

  start("overflow=1GiB,mode=segments", {.memory = kGiB});
  EXPECT_THAT([&] { use(kGiB + kMiB); }, fails_because("this device uses segments"));
  start("overflow=8GiB", {.memory = kGiB, .host_memory = kGiB});
  EXPECT_THAT([&] { use(2 * kGiB); }, fails_because("the host has only 1.00 GiB available"));
}

}  // namespace
}  // namespace tally::test
