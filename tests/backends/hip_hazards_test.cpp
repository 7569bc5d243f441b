// What HIP's own source shows of its events, pinned memory and pages. The numbers are those of the
// table in docs/testing.md.
#include <thread>

#include "tests/support/hip_fixture.h"
#include "tests/support/scoped_limit.h"

namespace tally::test::hip_job {
namespace {

constexpr std::array kReleases{502, 507, 602, 603, 604, 702};

hipEvent_t event_on(Stream stream) {
  hipEvent_t event = nullptr;
  ok(hipEventCreateWithFlags(&event, hipEventDisableTiming));
  ok(hipEventRecord(event, native(stream)));
  return event;
}

// H24
TEST_F(Hip, TheStandInReportsAnEventThatReadsItsDestroyedStream) {
  for (const int version : kReleases) {
    start("", {.version = version});
    const Stream stream = new_stream();
    hipEvent_t event = event_on(stream);
    ok(hipStreamDestroy(native(stream)));
    EXPECT_EQ(hipEventQuery(event) != hipSuccess, version >= 602);
    EXPECT_EQ(hipEventSynchronize(event) != hipSuccess, version >= 507);
    EXPECT_EQ(gpu::take_violations().size(), (version >= 602) + (version >= 507));
  }
}

// H24
TEST_F(Hip, MemoryIsReclaimedFromADestroyedStreamAndOnlyAfterItsWork) {
  for (const int version : kReleases) {
    SCOPED_TRACE(version);
    start("", {.version = version});
    const Stream stream = new_stream();
    const Address block = use_and_free(kBlock, stream);
    ok(hipStreamDestroy(native(stream)));
    EXPECT_NE(use(kBlock), block);
    gpu::finish_all();
    EXPECT_EQ(use(kBlock), block);
  }
}

// H24
TEST_F(Hip, AReleaseWaitsForADestroyedStreamWhetherItsWorkHasEndedOrNot) {
  for (const int version : kReleases) {
    for (const bool ended : {false, true}) {
      start("", {.version = version});
      const Stream stream = new_stream();
      use_and_free(kBlock, stream);
      if (ended) gpu::finish_all();
      ok(hipStreamDestroy(native(stream)));
      allocator->release();
      EXPECT_EQ(gpu::held_bytes(0), 0) << version;
    }
  }
}

// H26
TEST_F(Hip, PinnedMemoryIsCoherentWithTheHost) {
  start();
  EXPECT_TRUE(gpu::is_coherent(allocator->allocate({kBlock, kPinnedHost})));
  void* portable = nullptr;
  ok(hipHostMalloc(&portable, kBlock, hipHostMallocPortable));
  EXPECT_FALSE(gpu::is_coherent(reinterpret_cast<Address>(portable)));
}

// H27
TEST_F(Hip, TheStandInBreaksACaptureAtAQueryOfItsStreamsEarlierEvent) {
  for (const int version : kReleases) {
    start("", {.version = version});
    const Stream stream = new_stream();
    hipEvent_t event = event_on(stream);
    ok(hipStreamBeginCapture(native(stream), hipStreamCaptureModeRelaxed));
    const bool breaks = version == 602 || version == 603;
    EXPECT_EQ(hipEventQuery(event) != hipSuccess, breaks);
    EXPECT_EQ(gpu::take_violations().size(), breaks);
  }
}

// H27. The capture is not announced, and the pinned cache could not know of it anyway.
TEST_F(Hip, ACaptureSurvivesTheMarkersThatItsStreamHadBefore) {
  for (const int version : kReleases) {
    SCOPED_TRACE(version);
    start("", {.version = version});
    const Stream stream = new_stream();
    use_and_free(kBlock, stream);
    const Address staging = allocator->allocate({kBlock, kPinnedHost, stream});
    gpu::launch_touch(native(stream), staging, kBlock);
    allocator->deallocate(staging);
    ok(hipStreamBeginCapture(native(stream), hipStreamCaptureModeRelaxed));
    for (int round = 0; round < 200; ++round) {
      const Address other = allocator->allocate({kBlock, kPinnedHost, kNoStream});
      ASSERT_NE(other, staging);
      allocator->deallocate(other);
    }
    use_and_free(2 * kBlock);
    end_valid_capture(stream);
  }
}

// H28
TEST_F(Hip, AHitDoesNotWaitForAMapThatWaitsForTheDefaultStream) {
  start("mode=pages", {.faults = {.mapping_waits_for_default_stream = true}});
  use(1000);
  const Address cached = use_and_free(1000);
  gpu::set_waits_block(true);
  const std::jthread missing([&] { use(kBlock); });
  while (gpu::blocked_threads() == 0) std::this_thread::yield();
  for (int i = 0; i < 200; ++i) EXPECT_EQ(use_and_free(1000), cached);
  gpu::set_waits_block(false);
  gpu::finish_all();
}

// H28
TEST_F(Hip, PagesSayOnceWhatTheyRisk) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto open_thrice = [&] {
    for (const char* settings : {"", "mode=pages", "mode=pages"}) {
      start(settings);
      use(kBlock);
    }
    std::exit(0);
  };
  EXPECT_EXIT(open_thrice(), testing::ExitedWithCode(0),
              "^tallyalloc: mode=pages has a risk here: HIP maps and unmaps [^\n]*\n$");
}

// H28
TEST_F(Hip, ALackOfDescriptorsForPagesIsNamed) {
  start("mode=pages", {.faults = {.pages_take_descriptors = true}});
  use(kBlock);
  gpu::fail_call("hipMalloc", 1, hipErrorOutOfMemory);
  const ScopedLimit no_files(RLIMIT_NOFILE, 0);
  EXPECT_THAT([&] { use(kBlock); }, fails_with(Errc::kOutOfMemory, "none is left (ulimit -n)"));
}

}  // namespace
}  // namespace tally::test::hip_job
