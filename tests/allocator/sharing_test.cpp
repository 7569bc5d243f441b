// When memory may pass from one stream to another.
#include <future>

#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

constexpr Bytes kBlock = 16 * kMiB;  // large enough for a segment to itself

class Sharing : public OnSim, public testing::WithParamInterface<const char*> {
 protected:
  Sharing() { start(GetParam()); }

  /// Whether a request is served without new memory.
  bool reuses(Stream stream) {
    const Bytes before = held();
    use(kBlock, stream);
    EXPECT_EQ(waited(), Nanos{});
    return held() == before;
  }
};

TEST_P(Sharing, TheSameStreamReusesABlockAtOnce) {
  use_and_free(kBlock, kSide);
  EXPECT_TRUE(reuses(kSide));
}

TEST_P(Sharing, AnotherStreamWaitsForTheOwnerButNotForItself) {
  use_and_free(kBlock, kSide);
  EXPECT_FALSE(reuses(kThird));
  sim->finish(0, kSide);
  EXPECT_TRUE(reuses(kThird));
}

TEST_P(Sharing, TheDefaultStreamIsFencedThoughNobodyRecordedIt) {
  const Address block = use(kBlock, kSide);
  sim->queue_work(0, Stream::kDefault);
  allocator->deallocate(block);
  sim->finish(0, kSide);
  EXPECT_FALSE(reuses(kThird));
  sim->finish(0, Stream::kDefault);
  EXPECT_TRUE(reuses(kThird));
}

TEST_P(Sharing, ARecordedStreamHoldsABlockBackFromItsOwnStreamToo) {
  const Address block = use(kBlock);
  EXPECT_TRUE(allocator->record_stream(block, kSide));
  sim->queue_work(0, kSide);
  allocator->deallocate(block);
  EXPECT_EQ(tally().pending, kBlock);
  EXPECT_FALSE(reuses(Stream::kDefault));
  sim->finish(0, kSide);
  sim->queue_work(0, kSide);  // later work does not matter
  EXPECT_TRUE(reuses(Stream::kDefault));
  EXPECT_EQ(tally().pending, 0);
}

TEST_P(Sharing, RecordingTheOwnStreamOrAForeignPointerDoesNothing) {
  const Address block = use(kBlock, kSide);
  EXPECT_TRUE(allocator->record_stream(block, kSide));
  EXPECT_FALSE(allocator->record_stream(0x1000, kThird));
  allocator->deallocate(block);
  EXPECT_TRUE(reuses(kSide));
}

TEST_P(Sharing, AFreeOnAnotherStreamWaitsForThatStream) {
  const Address block = use(kBlock);
  sim->queue_work(0, kSide);
  allocator->deallocate(block, kSide);
  EXPECT_FALSE(reuses(Stream::kDefault));
  sim->finish(0, kSide);
  EXPECT_TRUE(reuses(Stream::kDefault));
}

TEST_P(Sharing, PinnedMemoryWaitsEvenForItsOwnStream) {
  const Request request{kBlock, kPinnedHost, kSide};
  const Address block = allocator->allocate(request);
  sim->queue_work(0, kSide);
  allocator->deallocate(block);
  EXPECT_NE(allocator->allocate(request), block);
  sim->finish(0, kSide);
  EXPECT_EQ(allocator->allocate({kBlock, kPinnedHost, kThird}), block);
  EXPECT_EQ(allocator->ledger.snapshot().sum(DeviceType::kCpu).allocated, 2 * kBlock);
}

TEST_P(Sharing, PinnedMemoryWithNoStreamWaitsOnlyForThoseRecordedOnIt) {
  const Request request{8 * kMiB, kPinnedHost, kNoStream};
  use(512);
  const Address block = allocator->allocate(request);
  allocator->deallocate(block);
  ASSERT_EQ(allocator->allocate(request), block);
  sim->queue_work(0, kSide);
  allocator->record_stream(block, kSide, 0);
  allocator->deallocate(block);
  EXPECT_NE(allocator->allocate(request), block);
  sim->finish(0, kSide);
  EXPECT_EQ(allocator->allocate(request), block);
}

TEST_P(Sharing, MemoryThatSeveralStreamsHoldPartsOfIsStillReleased) {
  std::vector<Address> blocks;
  for (const Stream stream : {kSide, kThird, Stream::kDefault}) {
    blocks.push_back(use(1000, stream));
    sim->finish_all();
  }
  for (const Address block : blocks) allocator->deallocate(block);
  EXPECT_EQ(held(), 2 * kMiB);
  allocator->release();
  EXPECT_EQ(held(), 0);
}

INSTANTIATE_TEST_SUITE_P(EachSetting, Sharing,
                         testing::Values("mode=pages", "mode=segments",
                                         "mode=pages,streams=durable",
                                         "mode=segments,streams=durable"));

using OnStreams = OnSim;

TEST_F(OnStreams, DurableOnesAreAllFencedAndNeedNoEventAtAFree) {
  start("streams=durable");
  use(kBlock, kThird);
  use_and_free(kBlock, kSide);
  sim->finish(0, kSide);
  EXPECT_EQ(calls(Call::kEventRecord), 0);
  use(kBlock);
  EXPECT_EQ(held(), 3 * kBlock);
}

TEST_F(OnStreams, OneForEachRequestCostsNeitherMemoryNorTimeInTheLongRun) {
  for (std::uintptr_t handle = 1; handle <= 3000; ++handle) {
    use_and_free(kBlock, Stream{handle});
    sim->destroy_stream(0, Stream{handle});
    sim->finish_all();
  }
  EXPECT_EQ(held(), kBlock);
  EXPECT_LT(calls(Call::kEventQuery), 2 * 3000);
}

TEST_F(OnStreams, AnIdleOneIsNotForgottenWhileADurableOneMayBeUsingItsMemory) {
  start("", {.work_time = std::chrono::hours(1)});
  allocator->allocate(
      {.size = 1, .device = kGpu, .stream = kThird, .lifetime = Lifetime::kDurable});
  const Address block = use(kBlock, kSide);
  sim->queue_work(0, kThird);  // reads the block, and is not recorded
  allocator->deallocate(block);
  sim->finish(0, kSide);
  for (std::uintptr_t handle = 10; handle < 100; ++handle) {
    use_and_free(1, Stream{handle});
    sim->finish(0, Stream{handle});
  }
  EXPECT_NE(use(kBlock), block);
}

// AddressSanitizer sees it if anything still points to the forgotten stream.
TEST_F(OnStreams, OneThatWasForgottenCanBeNamedAgain) {
  for (std::uintptr_t handle = 10; handle < 100; ++handle) {
    allocator->deallocate(use(kBlock), Stream{handle});
    sim->finish_all();
    allocator->release();
    use_and_free(kBlock, Stream{handle});
    EXPECT_EQ(held(), kBlock);
    sim->finish_all();
  }
}

TEST_P(Sharing, AStreamFoundToBeDurableIsFencedBeyondItsLastFree) {
  start(GetParam(), {.work_time = std::chrono::hours(1)});
  const Address block = use(kBlock);
  use_and_free(1, kSide);
  sim->finish_all();
  allocator->allocate({.size = 1, .device = kGpu, .stream = kSide, .lifetime = Lifetime::kDurable});
  sim->queue_work(0, kSide);  // reads the block, and is not recorded
  allocator->deallocate(block);
  EXPECT_FALSE(reuses(kThird));
}

TEST_P(Sharing, AnExpectedCaptureThatNeverComesLapses) {
  const auto elsewhere_it_is_capturing = [this] {
    return std::async(std::launch::async,
                      [this] { return allocator->device(kGpu).captures.under_way(); })
        .get();
  };
  allocator->device(kGpu).captures.begin(kSide, {}, PoolName{}, Lifetime::kDurable);
  EXPECT_TRUE(elsewhere_it_is_capturing());
  EXPECT_FALSE(allocator->device(kGpu).captures.under_way());
  EXPECT_FALSE(elsewhere_it_is_capturing());

  allocator->device(kGpu).captures.begin(Stream::kDefault, {}, PoolName{});
  EXPECT_TRUE(allocator->device(kGpu).captures.under_way());
  sim->set_time(std::chrono::hours(1));
  EXPECT_TRUE(allocator->device(kGpu).captures.under_way()) << "a capture may take any time";
  sim->set_capturing(0, kSide, true);
  allocator->deallocate(
      allocator->allocate({1, kGpu, kSide, 0, PoolId::kNone, Lifetime::kDurable}));
  sim->set_capturing(0, kSide, false);
  EXPECT_FALSE(allocator->device(kGpu).captures.under_way()) << "its stream has become known";
}

}  // namespace
}  // namespace tally::test
