#include <algorithm>
#include <map>
#include <random>

#include "allocator/checkpoint.h"
#include "allocator/named_pools.h"
#include "base/attempt.h"
#include "base/text.h"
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
  const PoolId pool = allocator->device(kGpu).pools.create();
  const Address block = use_and_free(8 * kMiB, kSide, pool);
  sim->finish_all();
  EXPECT_NE(use_and_free(8 * kMiB, kSide), block);
  EXPECT_NE(use(8 * kMiB, kSide, allocator->device(kGpu).pools.create()), block);
  EXPECT_EQ(use(8 * kMiB, kSide, pool), block);
  EXPECT_EQ(held(), 24 * kMiB);
}

TEST_F(Pool, KeepsItsMemoryUntilItIsReleasedAndItsLiveBlocksAfterThat) {
  const PoolId pool = allocator->device(kGpu).pools.create();

  const Address live = use(4 * kMiB, kSide, pool);
  use_and_free(8 * kMiB, kSide, pool);
  allocator->release();
  EXPECT_EQ(held(), 12 * kMiB);

  allocator->device(kGpu).pools.release(pool);
  EXPECT_THAT([&] { use(1, kSide, pool); }, fails_with(Errc::kInvalidArgument, "no pool"));
  allocator->release();
  EXPECT_EQ(held(), 4 * kMiB);
  allocator->deallocate(live);
  EXPECT_EQ(held(), 4 * kMiB) << "a free does not wait for the device";
  allocator->release();
  EXPECT_EQ(held(), 0);
}

TEST_F(Pool, OutlastsAReplayThatWasQueuedLongAfterItsLastFree) {
  start("mode=segments,trim=on", {.work_time = std::chrono::hours(1)});
  std::map<Address, Bytes> segments;
  const PoolId pool =
      allocator->device(kGpu).pools.create(std::make_shared<Source>(*allocator, segments));
  use_and_free(8 * kMiB, Stream::kDefault, pool);
  sim->finish_all();
  allocator->release();
  sim->queue_work(0, Stream::kDefault);
  allocator->device(kGpu).pools.release(pool);
  use(kGiB);
  EXPECT_FALSE(segments.empty());
  allocator->release();
  EXPECT_TRUE(segments.empty());
}

TEST_F(Pool, ACheckpointIsRefusedWholeIfItWouldHaveToWaitInACapture) {
  const PoolId pool = allocator->device(kGpu).pools.create();
  const Address saved = use(4 * kKiB, kSide, pool);
  const Checkpoint checkpoint = take_checkpoint(*allocator, kGpu, pool);
  allocator->deallocate(saved);
  const Address later = use(8 * kKiB, kSide, pool);
  sim->queue_work(0, kThird);
  allocator->record_stream(later, kThird);

  allocator->device(kGpu).captures.begin(kSide);
  EXPECT_THAT([&] { restore_checkpoint(*allocator, checkpoint); }, fails_with(Errc::kCapturing));
  EXPECT_EQ(tally().requested, 8 * kKiB);
  allocator->device(kGpu).captures.end(kSide);
  EXPECT_EQ(restore_checkpoint(*allocator, checkpoint).at(0).address, later);
  EXPECT_EQ(allocator->locate(saved)->block.requested, 4 * kKiB);
  EXPECT_GT(waited(), Nanos{});
}

TEST_F(Pool, OutlastsARequestThatWasRoutedToItAsItWasReleased) {
  NamedPools named_pools(*allocator);
  const PoolName name{0, 7};
  named_pools.begin(kGpu, name, [&](Stream /*any*/) {
    named_pools.end(kGpu, name);
    named_pools.release(kGpu, name);
    return true;
  });
  const Address block = named_pools.allocate({kMiB, kGpu});
  EXPECT_EQ(allocator->locate(block)->pool_name, name);
  EXPECT_EQ(named_pools.references(kGpu, name), 0);
  EXPECT_THAT([&] { named_pools.release(kGpu, name); },
              fails_with(Errc::kInvalidArgument, "released"));
  allocator->deallocate(block);
  allocator->release();
  EXPECT_EQ(held(), 0);
}

TEST_F(Pool, AThreadsRouteIsItsOwn) {
  NamedPools named_pools(*allocator);
  named_pools.begin(kGpu, {0, 7}, [](Stream /*any*/) { return true; }, std::this_thread::get_id());
  std::jthread([&] {
    EXPECT_FALSE(allocator->locate(named_pools.allocate({1, kGpu}))->pooled);
  }).join();
  EXPECT_TRUE(allocator->locate(named_pools.allocate({1, kGpu}))->pooled);
}

TEST_F(Pool, ABlockFreedInACaptureGoesBackOnlyAfterItsStreamsEarlierWork) {
  start("", {.work_time = std::chrono::hours(1)});
  const PoolId pool = allocator->device(kGpu).pools.create();
  const Address block = use(8 * kMiB, kSide, pool);
  sim->set_capturing(0, kSide, true);
  allocator->deallocate(block);
  sim->set_capturing(0, kSide, false);
  sim->set_time(std::chrono::minutes(1));
  allocator->device(kGpu).pools.release(pool);
  allocator->release();
  EXPECT_EQ(held(), 0);
  EXPECT_GT(waited(), std::chrono::minutes(50));
}

TEST_F(Pool, TakesItsMemoryFromAUsersAllocatorWithNoLockHeld) {
  std::map<Address, Bytes> segments;
  auto source = std::make_shared<Source>(*allocator, segments);
  const std::weak_ptr<Source> watched = source;
  const PoolId pool = allocator->device(kGpu).pools.create(std::move(source));

  const Address block = use(8 * kMiB, kSide, pool);
  const auto& [base, size] = *segments.rbegin();
  EXPECT_TRUE(block % 512 == 0 && block >= base && block + 8 * kMiB <= base + size);
  EXPECT_THROW(use(100 * kMiB, kSide, pool), OutOfMemory);

  allocator->device(kGpu).pools.release(pool);
  allocator->release();
  EXPECT_FALSE(watched.expired());
  allocator->deallocate(block);
  allocator->release();
  EXPECT_TRUE(segments.empty());
  EXPECT_TRUE(watched.expired());
}

// Each rank frees in another order, has other memory beside the pool, and has more or less room.
TEST_F(Pool, RanksThatMakeTheSameRequestsGetTheSameSegmentsAndOffsets) {
  const auto layout_of = [&](unsigned rank) {
    std::map<Address, Bytes> segments;
    start("");
    use(rank * kGiB + 1);
    const PoolId pool =
        allocator->device(kGpu).pools.create(std::make_shared<Source>(*allocator, segments));
    std::mt19937 same(1);
    std::mt19937 own(rank);
    std::vector<Address> live;
    std::vector<std::pair<Address, Bytes>> layout;
    for (int step = 0; step < 40; ++step) {
      for (int request = 0; request < 8; ++request) {
        allocator->configuration.change(
            concat("limit=", rank % 2 == 0 ? kTiB : tally().reserved + 70 * kMiB));
        const Bytes size = std::array{4 * kKiB, 3 * kMiB, 12 * kMiB, 32 * kMiB}.at(same() % 4);
        layout.emplace_back(live.emplace_back(use(size, Stream::kDefault, pool)), size);
      }
      std::ranges::shuffle(live, same);
      std::shuffle(live.end() - 7, live.end(), own);
      for (int freed = 0; freed < 7; ++freed, live.pop_back()) allocator->deallocate(live.back());
    }
    layout.insert(layout.end(), segments.begin(), segments.end());
    allocator->configuration.change("limit=off");
    for (const Address block : live) allocator->deallocate(block);
    allocator->device(kGpu).pools.release(pool);
    allocator->release();
    EXPECT_TRUE(segments.empty());
    return layout;
  };
  const auto first = layout_of(0);
  for (unsigned rank = 1; rank < 4; ++rank) EXPECT_EQ(layout_of(rank), first) << rank;
}

}  // namespace
}  // namespace tally::test
