// H23 in docs/testing.md: green contexts.
#include "tests/support/cuda_fixture.h"

#if CUDA_VERSION >= 12080

namespace tally::test {
namespace {

class GreenContext : public OnCuda {
 protected:
  void SetUp() override {
    start();
    ok(cuGreenCtxCreate(&green, nullptr, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    ok(cuCtxFromGreenCtx(&context, green));
  }

  Stream green_stream() const {
    CUstream stream = nullptr;
    ok(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
    return Stream{reinterpret_cast<std::uintptr_t>(stream)};
  }

  CUgreenCtx green = nullptr;
  CUcontext context = nullptr;
};

TEST_P(GreenContext, ABlockOnItsStreamGoesToOthersOnlyAfterItsWork) {
  const Stream stream = green_stream();
  const Address block = use_and_free(kBlock, stream);
  EXPECT_EQ(use_and_free(kBlock, stream), block);
  EXPECT_NE(use(kBlock), block);
  stand_in::finish_all();
  use(kBlock);
  EXPECT_EQ(stand_in::held_bytes(0), 2 * kBlock);
}

TEST_P(GreenContext, StaysCurrentThroughAMissAndARelease) {
  ok(cuCtxSetCurrent(context));
  use_and_free(kBlock);
  allocator->release();
  CUcontext current = nullptr;
  ok(cuCtxGetCurrent(&current));
  EXPECT_EQ(current, context);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(GreenContext, NothingIsReusedOrUnmappedUnderItsDefaultStreamsWork) {
  const Stream other = new_stream();
  ok(cuCtxPushCurrent(context));
  const Address block = use_and_free(kBlock);
  ok(cuCtxPopCurrent(nullptr));
  EXPECT_NE(use_and_free(kBlock, other), block);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(GreenContext, ItsEndLeavesTheAllocatorWorking) {
  const Stream stream = green_stream();
  allocator->deallocate(
      allocator->allocate({kBlock, kCuda0, stream, 0, PoolId::kNone, Lifetime::kDurable}));
  const Address block = use(kBlock, stream);
  ok(cuGreenCtxDestroy(green));
  allocator->deallocate(block, kNoStream);
  use_and_free(kBlock);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(GreenContext, AnotherStreamsCaptureStaysValid) {
  const Stream stream = green_stream();
  const Stream captured = new_stream();
  const Address block = use(kBlock, stream);
  allocator->device(kCuda0).captures.begin(captured);
  ok(cuStreamBeginCapture(cu(captured), CU_STREAM_CAPTURE_MODE_GLOBAL));
  allocator->deallocate(block);
  use_and_free(2 * kBlock, stream);
  end_valid_capture(captured);
  allocator->device(kCuda0).captures.end(captured);
}

TEST_P(GreenContext, TheStandInOrdersNothingBetweenTheTwoDefaultStreams) {
  const Address block = use(kBlock);
  CUevent event = nullptr;
  ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  ok(cuCtxSetCurrent(context));
  stand_in::launch_touch(nullptr, block, kBlock);
  EXPECT_EQ(cuEventRecord(event, nullptr), CUDA_ERROR_INVALID_HANDLE);
  EXPECT_THAT(stand_in::take_violations(),
              testing::ElementsAre(testing::StartsWith("race"), testing::StartsWith("event")));
}

TALLY_IN_EACH_MODE(GreenContext);

}  // namespace
}  // namespace tally::test

#endif
