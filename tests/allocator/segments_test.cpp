// Which idle segments a request may cut up, and how large pinned ones are.
#include <random>

#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

class Segments : public OnSim {
 protected:
  Segments() { start("mode=segments"); }
};

TEST_F(Segments, ASmallBlockThatStaysPinsNoHugeOne) {
  for (const Stream stream : {Stream::kDefault, kSide}) {
    start("mode=segments");
    for (const Bytes size : {kGiB, 2 * kGiB, 3 * kGiB}) {
      use_and_free(size);
      sim->finish_all();
      use(12 * kMiB, stream);
    }
    allocator->release();
    EXPECT_EQ(held(), 36 * kMiB);
  }
}

TEST_F(Segments, ManySmallBlocksDoShareAHugeOne) {
  use_and_free(4 * kGiB);
  for (int i = 0; i < 300; ++i) use(12 * kMiB);
  EXPECT_LE(held(), 4 * kGiB + 4 * kGiB / 50);
}

TEST_F(Segments, AHugeOneIsFreedOrElseCutUpWhenMemoryIsShort) {
  start("mode=segments,limit=1GiB");
  use_and_free(kGiB);
  use(12 * kMiB);
  EXPECT_EQ(held(), 12 * kMiB);

  start("mode=segments,limit=1GiB");
  const Address huge = use_and_free(kGiB);
  allocator->device(kGpu).captures.begin(kSide);
  EXPECT_EQ(allocator->allocate({12 * kMiB, kGpu}), huge) << "a capture forbids the flush";
  allocator->device(kGpu).captures.end(kSide);
}

TEST_F(Segments, NoneAboveTheMaxSplitSizeIsCutUpForAMuchSmallerRequest) {
  allocator->configuration.set_max_split_size(64 * kMiB);
  const Address large = use_and_free(100 * kMiB);
  EXPECT_NE(use(40 * kMiB), large);
  EXPECT_NE(use(80 * kMiB), large);
  EXPECT_EQ(use_and_free(82 * kMiB), large);
  allocator->configuration.set_max_split_size(kUnlimited);
  EXPECT_EQ(use(40 * kMiB), large);
}

TEST_F(Segments, PinnedBlocksOfMixedSizesTakeLittleMoreThanTheirBytes) {
  std::mt19937_64 random(1);
  for (const Bytes spread : {8 * kMiB, 100 * kMiB}) {
    start("");
    for (int i = 0; i < 40; ++i) allocator->allocate({16 * kMiB + random() % spread, kPinnedHost});
    EXPECT_LE(tally().reserved, tally().requested + tally().requested / 10);
  }
}

}  // namespace
}  // namespace tally::test
