// Graph capture. The numbers are those of the table in docs/testing.md.
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

using Capture = OnCuda;

void begin(Stream stream, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
  ok(cuStreamBeginCapture(cu(stream), mode));
}

// H1
TEST_P(Capture, RunningOutOfMemoryNeitherFreesNorWaitsAndTheCaptureStillEnds) {
  start("", {.memory = 64 * kMiB});
  const Stream stream = new_stream();
  const PoolId pool = allocator->device(kCuda0).pools.create();
  use_and_free(40 * kMiB, stream);
  begin(stream);
  EXPECT_THAT([&] { allocator->allocate({40 * kMiB, kCuda0, stream, 0, pool}); },
              fails_with(Errc::kOutOfMemory, "while a graph is being captured"));
  EXPECT_EQ(waits_and_frees(), 0);
  EXPECT_NE(allocator->allocate({kBlock, kCuda0, stream, 0, pool}), 0);
  end_valid_capture(stream);
  EXPECT_NE(allocator->allocate({40 * kMiB, kCuda0, stream, 0, pool}), 0);
}

// H2
TEST_P(Capture, AReleaseIsPutOffAndRunsOnceAtTheFirstCallAfterwards) {
  for (const char* settings : {"release_threshold=4MiB", "release_threshold=off"}) {
    start(settings);
    const Stream stream = new_stream();
    const std::array blocks{use(kBlock, stream), use(kBlock, stream)};
    stand_in::finish_all();
    begin(stream);
    for (const Address block : blocks) allocator->deallocate(block, stream);
    if (allocator->configuration.settings().release_threshold == Amount{0}) allocator->release();
    EXPECT_EQ(tally().freed_since_release, 2 * kBlock);
    EXPECT_EQ(stand_in::held_bytes(0), 2 * kBlock);
    EXPECT_EQ(std::pair(tally().releases, tally().releases_deferred), std::pair(0UL, 1UL));
    end_valid_capture(stream);

    use(512, stream);
    EXPECT_EQ(stand_in::held_bytes(0), 2 * kMiB);
    use_and_free(512, stream);
    EXPECT_EQ(tally().releases, 1);
  }
}

// H3
TEST_P(Capture, AnotherThreadsCrossingLeavesItValidInEveryMode) {
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                          CU_STREAM_CAPTURE_MODE_RELAXED}) {
    // Known to the allocator by announcement, by the legacy stream, or by asking a durable stream.
    for (const std::string_view known_by : {"announcement", "blocking", "durable"}) {
      SCOPED_TRACE(concat(known_by, " ", static_cast<int>(mode)));
      start(concat("release_threshold=8MiB", known_by == "durable" ? ",streams=durable" : ""));
      const Stream captured =
          new_stream(known_by == "blocking" ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
      const Stream other = new_stream();
      const Address input = use(kBlock, captured);
      if (known_by == "announcement") allocator->device(kCuda0).captures.begin(captured);
      begin(captured, mode);
      stand_in::launch_touch(cu(captured), input, kBlock);
      const std::uint64_t legacy_uses = stand_in::legacy_stream_uses();
      on_thread([&] { use_and_free(kBlock, other); }).join();
      EXPECT_EQ(stand_in::legacy_stream_uses(), legacy_uses);
      EXPECT_EQ(waits_and_frees(), 0);
      EXPECT_EQ(tally().releases_deferred, 1);
      end_valid_capture(captured);

      stand_in::finish_all();
      if (known_by == "announcement") allocator->device(kCuda0).captures.end(captured);
      use(512, other);
      EXPECT_EQ(stand_in::held_bytes(0), kBlock + 2 * kMiB);
    }
  }
}

// H3, where nothing gives the capture away.
TEST_P(Capture, OneThatTheAllocatorCannotSeeSurvivesARelease) {
  start("release_threshold=8MiB");
  const Stream captured = new_stream();
  const Stream other = new_stream();
  const Address block = use(kBlock, other);
  stand_in::finish_all();
  begin(captured);
  on_thread([&] { allocator->deallocate(block); }).join();
  EXPECT_EQ(tally().releases, 1);
  EXPECT_EQ(stand_in::calls("cuCtxSynchronize"), 0);
  end_valid_capture(captured);
}

TEST_P(Capture, AReserveGetsAClearErrorAndDoesNoHarm) {
  start();
  const Stream stream = new_stream();
  use_and_free(kBlock, stream);
  begin(stream);

  EXPECT_THAT([&] { allocator->device(kCuda0).reserve(2 * kBlock, stream); },
              fails_with(Errc::kCapturing, "reserve before"));
  EXPECT_EQ(tally().pages_moved, 0);
  end_valid_capture(stream);
}

TEST_P(Capture, ABlockOfItsStreamThatIsFreedDuringItIsHeldUntilItEnds) {
  start();
  const Stream stream = new_stream();
  const Address block = use(kBlock, stream);
  stand_in::finish_all();
  allocator->device(kCuda0).captures.begin(stream);
  begin(stream);
  allocator->deallocate(block);
  EXPECT_NE(use(kBlock), block);
  EXPECT_EQ(tally().pending, kBlock);
  end_valid_capture(stream);
  allocator->device(kCuda0).captures.end(stream);
  EXPECT_EQ(use(kBlock, stream), block);
  EXPECT_THAT([&] { allocator->device(kCuda0).captures.end(stream); },
              fails_with(Errc::kInvalidArgument));
}

TEST_P(Capture, OtherStreamsGoOnReusingTheirBlocks) {
  for (const char* settings : {"streams=transient", "streams=durable"}) {
    start(settings);
    const Stream captured = new_stream();
    const std::array others{new_stream(), Stream::kDefault};
    allocator->device(kCuda0).captures.begin(captured);
    begin(captured);
    on_thread([&] {
      for (const Stream other : others) {
        const Address first = use_and_free(kBlock, other);
        for (int round = 0; round < 100; ++round) ASSERT_EQ(use_and_free(kBlock, other), first);
      }
    }).join();
    EXPECT_EQ(stand_in::held_bytes(0), 2 * kBlock);
    end_valid_capture(captured);
    allocator->device(kCuda0).captures.end(captured);
  }
}

TEST_P(Capture, AReleaseOfPinnedMemoryIsPutOffWithTheGpus) {
  start();
  const Stream stream = new_stream();
  const Address staging = allocator->allocate({kBlock, kPinnedHost, stream});
  stand_in::launch_touch(cu(stream), staging, kBlock);
  allocator->deallocate(staging);
  allocator->device(kCuda0).captures.begin(stream);
  begin(stream);
  allocator->release();
  EXPECT_EQ(waits_and_frees() + stand_in::calls("cuMemFreeHost"), 0);
  end_valid_capture(stream);
  allocator->device(kCuda0).captures.end(stream);
  allocator->release();
  EXPECT_EQ(stand_in::pinned_bytes(), 0);
}

TEST_P(Capture, AGraphReplaysOnItsPoolAfterChurnAndARelease) {
  start();
  const Stream stream = new_stream();
  const Request request{kBlock, kCuda0, stream, 0, allocator->device(kCuda0).pools.create()};
  allocator->device(kCuda0).captures.begin(stream);
  begin(stream);
  const Address scratch = allocator->allocate(request);
  stand_in::launch_fill(cu(stream), scratch, kBlock, 3);
  allocator->deallocate(scratch);
  EXPECT_EQ(allocator->allocate(request), scratch);
  stand_in::launch_check(cu(stream), scratch, kBlock, 3);
  allocator->deallocate(scratch);
  CUgraph graph = nullptr;
  CUgraphExec runnable = nullptr;
  ok(cuStreamEndCapture(cu(stream), &graph));
  allocator->device(kCuda0).captures.end(stream);
  ok(cuGraphInstantiateWithFlags(&runnable, graph, 0));

  use_and_free(3 * kBlock);
  allocator->release();
  ok(cuGraphLaunch(runnable, nullptr));
  ok(cuGraphExecDestroy(runnable));
  ok(cuGraphDestroy(graph));
  allocator->device(kCuda0).pools.release(request.pool);
  EXPECT_EQ(stand_in::held_bytes(0), kBlock);
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TALLY_IN_EACH_MODE(Capture);

}  // namespace
}  // namespace tally::test
