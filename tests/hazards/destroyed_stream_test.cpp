// Blocks that outlive the stream that they were allocated on.
#include "tests/support/c_abi.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

using DestroyedStream = OnCuda;

TEST_P(DestroyedStream, ItsBlockWaitsForItsWorkAndIsThenReleased) {
  start();
  for (int round = 0; round < 5; ++round) {
    const Stream stream = new_stream();
    const Address block = use(kBlock, stream);
    ok(cuStreamDestroy(cu(stream)));
    allocator->deallocate(block, kNoStream);
    use_and_free(kBlock);  // a race, if this were the same memory
  }
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(DestroyedStream, ANewStreamWithItsHandleDoesNotGetItsBlockEarly) {
  start();
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  ok(cuStreamDestroy(cu(stream)));
  ASSERT_EQ(new_stream(), stream);
  allocator->deallocate(block, kNoStream);
  EXPECT_NE(use(kBlock, stream), block);
  stand_in::finish(cu(stream));
  EXPECT_NE(use(kBlock, stream), block);
  EXPECT_EQ(tally().pending, kBlock);
  allocator->release();
  EXPECT_EQ(tally().pending, 0);
}

TEST_P(DestroyedStream, OneForEachRequestWaitsForTheDeviceOnlyWhenMemoryIsShort) {
  start();
  for (int round = 0; round < 100; ++round) {
    if (round == 60) {
      EXPECT_EQ(waits_and_frees() + stand_in::calls("cuCtxRecordEvent"), 0);
    }
    const Stream stream = new_stream();
    const Address block = use(kBlock, stream);
    ok(cuStreamDestroy(cu(stream)));
    allocator->deallocate(block, kNoStream);
  }
  EXPECT_LE(tally().reserved, 40 * kBlock);
}

TEST_P(DestroyedStream, ItsBlockServesARequestThatWouldOtherwiseFail) {
  start("", {.memory = kBlock});
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  ok(cuStreamDestroy(cu(stream)));
  allocator->deallocate(block, kNoStream);
  EXPECT_NE(use(kBlock), 0);
}

TEST_P(DestroyedStream, TheWaitForItsWorkKeepsOutOfACapture) {
  start();
  const Stream captured = new_stream();
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  ok(cuStreamDestroy(cu(stream)));
  allocator->deallocate(block, kNoStream);
  allocator->device(kCuda0).captures.begin(captured);
  ok(cuStreamBeginCapture(cu(captured), CU_STREAM_CAPTURE_MODE_GLOBAL));
  allocator->release();
  end_valid_capture(captured);
  allocator->device(kCuda0).captures.end(captured);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(DestroyedStream, OneThatIsStillThereReusesItsBlockAtOnce) {
  start();
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  for (int round = 0; round < 10; ++round) {
    allocator->deallocate(block, kNoStream);
    ASSERT_EQ(use(kBlock, stream), block);
  }
}

TALLY_IN_EACH_MODE(DestroyedStream);

/// The caller has given the driver a dead handle, by way of the allocator.
void expect_only_dead_handles() {
  EXPECT_THAT(stand_in::take_violations(),
              testing::AllOf(testing::Not(testing::IsEmpty()),
                             testing::Each(testing::StartsWith("dead-handle"))));
}

TEST(NamingADestroyedStream, InAFreeIsReportedOnceAndLosesNoMemory) {
  const auto body = [] {
    ok(cuInit(0));
    use_device(0);
    for (int round = 0; round < 2; ++round) {
      CUstream stream = cu(new_stream());
      void* const block = tally_malloc(kBlock, 0, stream);
      stand_in::launch_touch(stream, address(block), kBlock);
      ok(cuStreamDestroy(stream));
      EXPECT_EQ(tally_deallocate(block, stream), TALLY_OK);
    }
    EXPECT_EQ(tally_release(), TALLY_OK);
    EXPECT_EQ(stand_in::held_bytes(0), 0);
    expect_only_dead_handles();
  };
  in_new_process("", body,
                 "^tallyalloc: a block was freed on a stream that had been destroyed[^\n]*\n$");
}

TEST(NamingADestroyedStream, AsDurableIsReportedOnceAndLosesNoMemory) {
  const auto body = [] {
    ok(cuInit(0));
    use_device(0);
    CUstream stream = cu(new_stream());
    void* const block = tally_malloc(kBlock, 0, stream);
    stand_in::launch_touch(stream, address(block), kBlock);
    tally_free(block, kBlock, 0, stream);
    ok(cuStreamDestroy(stream));
    void* const other = tally_malloc(kBlock, 0, nullptr);
    stand_in::launch_touch(nullptr, address(other), kBlock);
    tally_free(other, kBlock, 0, nullptr);
    EXPECT_EQ(tally_release(), TALLY_OK);
    EXPECT_EQ(stand_in::held_bytes(0), 0);
    expect_only_dead_handles();
  };
  in_new_process("streams=durable", body, "^tallyalloc: [^\n]*Set streams=transient[^\n]*\n$");
}

}  // namespace
}  // namespace tally::test
