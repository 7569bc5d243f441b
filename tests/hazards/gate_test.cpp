// The gate, and the work and the captures that the allocator knows nothing of. The numbers are
// those of the table in docs/testing.md.
#include <future>

#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

static_assert(!std::is_default_constructible_v<StreamPass> &&
                  !std::is_default_constructible_v<WaitPass> &&
                  !std::is_constructible_v<WaitPass, Gate&, std::atomic<int>&> &&
                  !std::is_constructible_v<DevicePass, Gate&, std::atomic<int>&> &&
                  !std::is_constructible_v<DevicePass, WaitPass>,
              "only the gate makes passes");

class TheGate : public OnCuda {
 protected:
  static void begin(Stream stream) {
    ok(cuStreamBeginCapture(cu(stream), CU_STREAM_CAPTURE_MODE_RELAXED));
  }

  /// Begins to capture `stream` at the last moment: as the first of these calls is about to be
  /// made.
  void begin_at(std::initializer_list<const char*> calls, Stream stream) {
    for (const char* call : calls) {
      stand_in::before_call(call, [this, stream] {
        if (!std::exchange(begun, true)) begin(stream);
      });
    }
  }

  bool begun = false;
};

TEST_P(TheGate, AReleaseOnRequestWaitsForAStreamThatWasNeverNamed) {
  start();
  const Stream copier = new_stream();
  const Address block = allocator->allocate({kBlock, kCuda0});
  stand_in::launch_read(cu(copier), block, kBlock);
  allocator->deallocate(block);
  allocator->release();
  EXPECT_EQ(cuStreamQuery(cu(copier)), CUDA_SUCCESS);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(TheGate, NoOtherThreadUnmapsWhileThatReleaseWaits) {
  start("", {.waits_block = true});
  const Address small = allocator->allocate({512, kCuda0});
  const Address block = allocator->allocate({kBlock, kCuda0});
  stand_in::launch_read(cu(new_stream()), block, kBlock);
  allocator->deallocate(block);
  const std::jthread releasing = on_thread([this] { allocator->release(); });
  until_a_thread_blocks();
  for (int call = 0; call < 200; ++call) allocator->deallocate(allocator->allocate({512, kCuda0}));
  EXPECT_TRUE(stand_in::can_access(0, block, kBlock));
  stand_in::finish_all();
  allocator->deallocate(small);
}

TEST_P(TheGate, ThatWaitLeavesAnUnknownCaptureAlone) {
  start();
  use_and_free(kBlock);
  const Stream library = new_stream();
  begin(library);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
  end_valid_capture(library);
}

TEST_P(TheGate, ADroppedGraphsPoolMakesNoOrdinaryCallWait) {
  start();
  const PoolId pool = allocator->device(kCuda0).pools.create();
  allocator->deallocate(allocator->allocate({kBlock, kCuda0, Stream::kDefault, 0, pool}));
  stand_in::launch_touch(cu(new_stream()), allocator->allocate({kMiB, kCuda0}), kMiB);
  allocator->device(kCuda0).pools.release(pool);
  for (int call = 0; call < 200; ++call) allocator->deallocate(allocator->allocate({512, kCuda0}));
  EXPECT_EQ(waits_and_frees(), 0);
}

TEST_P(TheGate, TheWaitOnAFullDeviceSparesACaptureThatNobodyKnowsOf) {
  start("headroom=0", {.memory = kBlock});
  const Stream copier = new_stream();
  const Stream capturing = new_stream();
  const Address block = allocator->allocate({kBlock, kCuda0});
  stand_in::launch_read(cu(copier), block, kBlock);
  allocator->deallocate(block);
  begin(capturing);
  allocator->release();
  end_valid_capture(capturing);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(TheGate, AFenceSparesACaptureThatBeginsInThatInstant) {
  start();
  const Stream durable = new_stream();
  allocator->deallocate(
      allocator->allocate({kBlock, kCuda0, durable, 0, PoolId::kNone, Lifetime::kDurable}));
  stand_in::launch_touch(cu(durable), allocator->allocate({kMiB, kCuda0, durable}), kMiB);
  const std::uint64_t ids = stand_in::calls("cuStreamGetId");

  begin_at({"cuEventRecord"}, durable);
  for (int call = 0; call < 3; ++call) use(kBlock);
  ASSERT_TRUE(begun);
  EXPECT_EQ(stand_in::calls("cuStreamGetId"), ids);
  end_valid_capture(durable);
}

// The pinned cache has a lock of its own, so the GPU's does not keep its free from the
// announcement.
TEST_P(TheGate, AnAnnouncementWaitsForAnotherThreadsQuestionAndAllowsNoMore) {
  start();
  const Stream stream = new_stream();
  const Address first = allocator->allocate({kMiB, kPinnedHost, stream});
  const Address second = allocator->allocate({kMiB, kPinnedHost, stream});
  std::promise<void> asking;
  std::atomic<int> stage = 0;
  stand_in::before_call("cuStreamGetId", [&] {
    if (int idle = 0; !stage.compare_exchange_strong(idle, 1)) return;
    asking.set_value();
    std::this_thread::sleep_for(200ms);
    stage = 2;
  });
  std::jthread freeing = on_thread([&] { allocator->deallocate(first); });
  asking.get_future().wait();
  allocator->device(kCuda0).captures.begin(stream);
  EXPECT_EQ(stage, 2);
  freeing.join();

  begin_at({"cuStreamGetId"}, stream);
  on_thread([&] { allocator->deallocate(second); });
  EXPECT_FALSE(begun);
  stand_in::before_call("cuStreamGetId", {});
  allocator->device(kCuda0).captures.end(stream);
}

TEST_P(TheGate, PinnedMemoryAndOtherAllocatorsKnowOfTheCapture) {
  start("release_threshold=1MiB");
  Allocator other(make_cuda_backend(), Settings{}.with("mode=segments"));
  const Stream stream = new_stream();
  const Address pinned = allocator->allocate({kBlock, kPinnedHost, kNoStream});
  other.deallocate(other.allocate({kBlock, kCuda0}));
  allocator->device(kCuda0).captures.begin(stream);
  allocator->deallocate(pinned);
  other.release();
  EXPECT_EQ(stand_in::calls("cuMemFreeHost") + waits_and_frees(), 0);
  allocator->device(kCuda0).captures.end(stream);
  allocator->release();
  EXPECT_EQ(stand_in::pinned_bytes(), 0);
}

TEST_P(TheGate, EveryStickyErrorEndsTheUseOfTheDriver) {
  for (const int error : {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    start();
    stand_in::fail_call(pages() ? "cuMemAddressReserve" : "cuMemAlloc", 1,
                        static_cast<CUresult>(error));
    EXPECT_THROW(use(kBlock), Error);
    const std::uint64_t calls = stand_in::total_calls();
    EXPECT_THROW(use(kBlock), Error) << error;
    EXPECT_EQ(stand_in::total_calls(), calls) << error;
  }
}

TALLY_IN_EACH_MODE(TheGate);

using MovedPages = OnCuda;

// H33
TEST_P(MovedPages, AreOutOfReachOfAKernelThatStartsEarly) {
  for (const int major : {8, 9}) {
    start("", {.compute_major = major});
    const std::array blocks{use(kBlock), use(kBlock), use(kBlock), use(kBlock)};
    allocator->deallocate(blocks[0]);
    allocator->deallocate(blocks[2]);
    use(2 * kBlock);
    EXPECT_GT(tally().pages_moved, 0);
    EXPECT_EQ(stand_in::calls("cuMemsetD32Async"), major >= 9 ? 1 : 0);
    EXPECT_EQ(waits_and_frees(), 0);
    stop();
    EXPECT_EQ(stand_in::pinned_bytes(), 0);
  }
}

TEST_P(MovedPages, StayWhileAnotherStreamsCaptureForbidsThatFill) {
  start();
  const std::array blocks{use(kBlock), use(kBlock), use(kBlock), use(kBlock)};
  allocator->deallocate(blocks[0]);
  allocator->deallocate(blocks[2]);
  const Stream blocking = new_stream(0);
  ok(cuStreamBeginCapture(cu(blocking), CU_STREAM_CAPTURE_MODE_RELAXED));
  allocator->allocate({2 * kBlock, kCuda0});
  EXPECT_EQ(tally().pages_moved, 0);
  end_valid_capture(blocking);
}

// H13
TEST_P(MovedPages, AreOpenToAPeerThatNobodyHasMentioned) {
  start("", {.devices = 3});
  const Address old = use(kBlock);
  use_device(1);
  use(kBlock, Stream::kDefault, kCuda1);
  use_device(0);
  allocator->deallocate(use(kBlock));
  for (const Address block : {old, use(2 * kBlock)})
    EXPECT_TRUE(stand_in::can_access(1, block, kBlock));
  EXPECT_FALSE(stand_in::ever_had_context(2));
}

TALLY_WITH_PAGES(MovedPages);

}  // namespace
}  // namespace tally::test
