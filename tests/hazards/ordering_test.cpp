// Devices, peers and streams. The numbers are those of the table in docs/testing.md.
#include "allocator/peers.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

using Ordering = OnCuda;

CUcontext current_context() {
  CUcontext context = nullptr;
  ok(cuCtxGetCurrent(&context));
  return context;
}

// H4
TEST_P(Ordering, AReleaseWaitsForTheBlocksOwnDeviceAndLeavesTheCurrentOneAlone) {
  start("", {.devices = 2});
  use_device(1);
  const Address block = use(kBlock, Stream::kDefault, kCuda1);
  CUcontext first = use_device(0);
  allocator->deallocate(block, Stream::kDefault);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(1), 0);
  EXPECT_EQ(current_context(), first);
}

// H5
TEST_P(Ordering, APeersRecordedWriteEndsBeforeAnyReuseOrRelease) {
  for (const bool default_stream : {false, true}) {
    start("", {.devices = 2, .waits_block = true});
    enable_peer(*allocator, kCuda1, kCuda0);
    const Address block = allocator->allocate({kBlock, kCuda0});
    use_device(1);
    const Stream peer = default_stream ? Stream::kDefault : new_stream();
    stand_in::launch_touch(cu(peer), block, kBlock);
    use_device(0);
    allocator->record_stream(block, peer);
    allocator->deallocate(block);
    EXPECT_NE(use_and_free(kBlock), block);
    stand_in::finish(nullptr);

    std::jthread releasing = on_thread([&] { allocator->release(); });
    until_a_thread_blocks();
    EXPECT_TRUE(stand_in::can_access(1, block, kBlock));
    stand_in::finish_all();
    releasing.join();
    EXPECT_EQ(stand_in::held_bytes(0), 0);
  }
}

// H6
TEST_P(Ordering, ADeviceThatNobodyUsesGetsNoContext) {
  start_cold("", {.devices = 2});
  const Address block = allocator->allocate({kBlock, kCuda1});
  std::jthread([&] {
    allocator->record_stream(block, Stream::kDefault);
    allocator->deallocate(block, Stream::kDefault);
    allocator->deallocate(allocator->allocate({kBlock, kPinnedHost}));
    EXPECT_EQ(tally().frees, 2);
    allocator->release();
    EXPECT_EQ(current_context(), nullptr);
  }).join();
  EXPECT_EQ(stand_in::held_bytes(1) + stand_in::pinned_bytes(), 0);
  EXPECT_FALSE(stand_in::ever_had_context(0));
}

// H8
TEST_P(Ordering, ANewStreamWithADeadOnesHandleWaitsForItsWork) {
  start();
  const Stream dead = new_stream();
  const Address block = use_and_free(kBlock, dead);
  ok(cuStreamDestroy(cu(dead)));
  use(kBlock);  // a miss, which must not name the dead stream
  ASSERT_EQ(new_stream(), dead);
  EXPECT_NE(use(kBlock, dead), block);
  stand_in::finish_all();
  EXPECT_EQ(use(kBlock, dead), block);
}

TEST_P(Ordering, ABlockOutlivesTheStreamThatItWasAllocatedOn) {
  start();
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  ok(cuStreamSynchronize(cu(stream)));
  ok(cuStreamDestroy(cu(stream)));
  allocator->deallocate(block, Stream::kDefault);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

// H9
TEST_P(Ordering, EachThreadsPerThreadStreamIsAStreamOfItsOwn) {
  start("streams=durable");
  const Stream per_thread{reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD)};
  const Address freed = use_and_free(kBlock, per_thread);
  on_thread([&] { EXPECT_NE(use(kBlock, per_thread), freed); }).join();
  EXPECT_EQ(use(kBlock, per_thread), freed);

  // Only its thread can name the stream, and yet another may free its blocks.
  on_thread([&] {
    allocator->deallocate(freed);
    EXPECT_NE(use(kBlock, per_thread), freed);
    allocator->release();
  }).join();
  EXPECT_EQ(stand_in::held_bytes(0), 2 * kBlock);
}

// H13
TEST_P(Ordering, APeerReachesBlocksMappedBeforeAfterAndByAMove) {
  start("", {.devices = 2});
  const Address donor = use(kBlock);
  const Address before = use(kBlock);
  EXPECT_FALSE(stand_in::can_access(1, before, kBlock));
  enable_peer(*allocator, kCuda1, kCuda0);
  enable_peer(*allocator, kCuda1, kCuda0);
  const Address after = use(kBlock);
  allocator->deallocate(donor);
  const Address moved = use(2 * kBlock);
  EXPECT_EQ(tally().pages_moved > 0, pages());
  EXPECT_TRUE(stand_in::can_access(1, before, kBlock));
  EXPECT_TRUE(stand_in::can_access(1, after, kBlock));
  EXPECT_TRUE(stand_in::can_access(1, moved, 2 * kBlock));
}

TEST_P(Ordering, PeersThatCannotReachEachOtherAreAClearError) {
  start("", {.devices = 2, .peers = false});
  EXPECT_THAT([&] { enable_peer(*allocator, kCuda1, kCuda0); },
              fails_with(Errc::kInvalidArgument, "no peer access"));
  EXPECT_NE(use(kBlock), 0);
}

// H18
TEST_P(Ordering, AFullDeviceWaitsForTheOnlyFitEvenBesideALiveBlock) {
  for (const bool recorded : {false, true}) {
    start("", {.memory = 32 * kMiB});
    const Stream side = new_stream();
    const Stream owner = recorded ? Stream::kDefault : side;
    use_and_free(32 * kMiB, owner);
    stand_in::finish_all();
    use(8 * kMiB, owner);
    const Address block = allocator->allocate({24 * kMiB, kCuda0, owner});
    stand_in::launch_touch(cu(side), block, 24 * kMiB);
    allocator->record_stream(block, side);
    allocator->deallocate(block);
    EXPECT_EQ(use(24 * kMiB), block);
  }
}

TALLY_IN_EACH_MODE(Ordering);

}  // namespace
}  // namespace tally::test
