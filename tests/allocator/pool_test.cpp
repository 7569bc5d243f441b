#include <map>

#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using Pool = OnSim;

/// Hands out addresses that are only 256-aligned, and calls back into the allocator as it does.
class Source : public SegmentSource {
 public:
  Source(Allocator& allocator, std::map<Address, Bytes>& segments)
      : allocator_(allocator), segments_(segments) {}
  ~Source() override {
    attempt([this] { reenter(); });
  }

  Address allocate(Bytes size) override {
    reenter();
    if (size > 64 * kMiB) return 0;
    next_ += kGiB;
    segments_[next_] = size;
    return next_;
  }

  void free(Address base, Bytes size) override {
    reenter();
    EXPECT_EQ(segments_.extract(base).mapped(), size);
  }

 private:
  void reenter() { allocator_.deallocate(allocator_.allocate({512, kGpu})); }

  Allocator& allocator_;
  std::map<Address, Bytes>& segments_;
  Address next_ = 256;
};

TEST_F(Pool, SharesNothingWithOrdinaryRequestsOrOtherPools) {
  const PoolId pool = allocator->create_pool(kGpu);
  const Address block = use_and_free(8 * kMiB, kSide, pool);
  sim->finish_all();
  EXPECT_NE(use_and_free(8 * kMiB, kSide), block);
  EXPECT_NE(use(8 * kMiB, kSide, allocator->create_pool(kGpu)), block);
  EXPECT_EQ(use(8 * kMiB, kSide, pool), block);
  EXPECT_EQ(calls(Call::kMalloc), 2);
}

TEST_F(Pool, KeepsItsMemoryWhileReferencedAndItsLiveBlocksAfterThat) {
  const PoolId pool = allocator->create_pool(kGpu);
  allocator->retain_pool(kGpu, pool);
  const Address live = use(4 * kMiB, kSide, pool);
  use_and_free(8 * kMiB, kSide, pool);
  allocator->release_pool(kGpu, pool);
  allocator->release();
  EXPECT_EQ(held(), 12 * kMiB);

  allocator->release_pool(kGpu, pool);
  EXPECT_THAT([&] { use(1, kSide, pool); }, fails_with(Errc::kInvalidArgument, "no pool"));
  allocator->release();
  EXPECT_EQ(held(), 4 * kMiB);
  allocator->deallocate(live);
  EXPECT_EQ(held(), 0);
}

TEST_F(Pool, KeepsABlockFreedInACaptureUntilItsStreamsEarlierWorkCanBeFenced) {
  start("", {.work_time = std::chrono::hours(1)});
  const PoolId pool = allocator->create_pool(kGpu);
  const Address block = use(8 * kMiB, kSide, pool);
  sim->set_capturing(0, kSide, true);
  allocator->deallocate(block);
  sim->set_capturing(0, kSide, false);
  sim->set_time(std::chrono::minutes(1));
  allocator->release_pool(kGpu, pool);
  allocator->release();
  EXPECT_EQ(held(), 8 * kMiB);

  use_and_free(512, kSide);
  allocator->release();
  EXPECT_EQ(held(), 0);
}

TEST_F(Pool, TakesItsMemoryFromAUsersAllocatorWithNoLockHeld) {
  std::map<Address, Bytes> segments;
  auto source = std::make_shared<Source>(*allocator, segments);
  const std::weak_ptr<Source> watched = source;
  const PoolId pool = allocator->create_pool(kGpu, std::move(source));

  const Address block = use(8 * kMiB, kSide, pool);
  const auto& [base, size] = *segments.rbegin();
  EXPECT_TRUE(block % 512 == 0 && block >= base && block + 8 * kMiB <= base + size);
  EXPECT_THROW(use(100 * kMiB, kSide, pool), OutOfMemory);

  allocator->release_pool(kGpu, pool);
  allocator->release();
  EXPECT_FALSE(watched.expired());
  allocator->deallocate(block);
  allocator->release();
  EXPECT_TRUE(segments.empty());
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace tally::test
