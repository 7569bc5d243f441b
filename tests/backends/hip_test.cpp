// Where HIP differs from CUDA. The numbers are those of the table in docs/testing.md.
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>
#include <thread>

#include "allocator/peers.h"
#include "backends/sharing.h"
#include "tests/support/hip_fixture.h"

namespace tally::test::hip_job {
namespace {

using testing::HasSubstr;

TEST_F(Hip, UsesSegmentsUnlessAskedForPages) {
  start();
  use_and_free(kBlock);
  EXPECT_THAT(mode(), HasSubstr("segments: the default on HIP"));
  EXPECT_EQ(gpu::calls("hipMalloc"), 1);
  EXPECT_EQ(gpu::calls("hipMemCreate") + gpu::calls("hipMemAddressReserve"), 0);

  start("mode=pages");
  EXPECT_THAT(mode(), HasSubstr("pages: set by mode=pages"));
  EXPECT_EQ(gpu::outstanding(), stand_in::Outstanding{});
  use_and_free(kBlock);
  EXPECT_EQ(gpu::calls("hipMalloc"), 0);

  start("mode=pages", {.exportable_pages = false});
  EXPECT_THAT(mode(), testing::ContainsRegex("^pages: .* cannot be exported"));
  use_and_free(kBlock);
}

TEST_F(Hip, FallsBackToSegmentsWherePagesHaveAFaultAndSaysWhich) {
  const std::pair<gpu::Config, const char*> cases[] = {
      {{.version = 507}, "pages need HIP 6, and this is 5.7"},
      {{.virtual_memory = false}, "hipErrorNotSupported"},
      {{.faults = {.access_rejects_sub_ranges = true}}, "hipMemSetAccess failed"},
      {{.faults = {.mappings_read_as_zeros = true}}, "does not keep what is written"}};
  for (const auto& [config, reason] : cases) {
    start("mode=pages", config);
    EXPECT_THAT(mode(), testing::AllOf(testing::StartsWith("segments: "), HasSubstr(reason)));
    EXPECT_EQ(gpu::outstanding(), stand_in::Outstanding{});
    use_and_free(kBlock);
  }
}

// H21
TEST_F(Hip, AReleaseReallyReturnsMemoryWhereReleasedPagesAreKept) {
  for (const bool for_ever : {false, true}) {
    for (const char* settings : {"", "mode=pages"}) {
      start(settings, {.faults = {.release_frees_nothing = for_ever,
                                  .pages_stay_with_addresses = !for_ever}});
      EXPECT_THAT(mode(), HasSubstr(*settings != '\0' ? "a released page does not become free"
                                                      : "the default"));
      const Bytes lost_to_the_trial = for_ever && *settings != '\0' ? 6 * kMiB : 0;
      use(kBlock);  // which would keep the addresses of a heap of pages
      use_and_free(64 * kMiB);
      allocator->release();
      EXPECT_EQ(gpu::held_bytes(0), kBlock + lost_to_the_trial);
    }
  }
}

// H10
TEST_F(Hip, ATrialThatFailsAtAnyCallLeavesNothingBehind) {
  for (const char* name : {"hipMemAddressReserve", "hipMemCreate", "hipMemMap", "hipMemSetAccess",
                           "hipMemsetD32Async", "hipMemcpyDtoHAsync", "hipMemGetInfo"}) {
    for (int nth = 1;; ++nth) {
      start("mode=pages");
      gpu::fail_call(name, nth, hipErrorUnknown);
      const std::string chosen = mode();
      if (gpu::failure_armed()) {
        EXPECT_GT(nth, 1) << name;
        break;
      }
      EXPECT_THAT(chosen, testing::AnyOf(HasSubstr(name), HasSubstr("cannot be exported")));
      EXPECT_EQ(gpu::outstanding(), stand_in::Outstanding{}) << name << " " << nth;
    }
  }
}

TEST_F(Hip, TheStandInBreaksAnAddressFreeAfterAWideUnmapOrAnEarlyRelease) {
  for (const bool wide : {false, true}) {
    start("", {.faults = {.wide_unmap_breaks_address_free = wide,
                          .early_release_breaks_address_free = !wide}});
    const Address base = backend->reserve(0, 2 * kBlock);
    const PageHandle page = backend->create_page(0, kBlock);
    backend->map(0, base, kBlock, page);
    if (wide) backend->map(0, base + kBlock, kBlock, page);
    if (!wide) backend->release_page(0, page);
    backend->unmap(0, base, wide ? 2 * kBlock : kBlock, page);
    EXPECT_THAT([&] { backend->unreserve(0, base, 2 * kBlock); }, fails_with(Errc::kDriver));
  }
  EXPECT_THAT([&] { backend->create_page(0, 1000); }, fails_with(Errc::kOutOfMemory));
  EXPECT_THAT(gpu::take_violations(), testing::ElementsAre(HasSubstr("granularity")));
}

TEST_F(Hip, RefusesAReleaseThatItDoesNotKnowAndAMachineWithoutADevice) {
  for (const auto& [version, text] : {std::pair(405, "4.5"), {501, "5.1"}, {800, "8.0"}}) {
    gpu::reset({.version = version});
    EXPECT_THAT(make_hip_backend,
                fails_with(Errc::kNoDevice, concat("version ", text, ", and tallyalloc needs")));
    EXPECT_EQ(hip_versions().running, text);
  }
  gpu::reset({.devices = 0});
  EXPECT_THAT(make_hip_backend, fails_with(Errc::kNoDevice, "no device"));
}

// H8
TEST_F(Hip, ARecycledHandleGetsABlockOnlyAfterTheOldStreamsWork) {
  for (const int version : {502, kWithoutIds, 700, 701}) {
    start("", {.version = version});
    const Stream stream = new_stream();
    const Address old = use_and_free(kBlock, stream);
    recycle(stream);
    const Address first = use_and_free(kBlock, stream);
    gpu::finish(native(stream));
    EXPECT_NE(first, old);
    EXPECT_EQ(use(kBlock, stream) == first, version >= 701);
    EXPECT_NE(use(kBlock, stream), old);
    gpu::finish_all();
    EXPECT_THAT((std::array{use(kBlock, stream), use(kBlock, stream)}), testing::Contains(old));
  }
}

// H8
TEST_F(Hip, WithoutIdsNeitherManyFreesNorALaterPromiseHideTheOldStreamsWork) {
  start("", {.version = kWithoutIds});
  Stream stream = new_stream();
  std::vector<Address> blocks(300);
  for (Address& block : blocks) block = use(512, stream);
  const Address last = allocator->allocate({kBlock, kHip0, stream});
  for (const Address block : blocks) allocator->deallocate(block, stream);
  hipEvent_t before_last = nullptr;
  ok(hipEventCreateWithFlags(&before_last, hipEventDisableTiming));
  ok(hipEventRecord(before_last, native(stream)));
  gpu::launch_touch(native(stream), last, kBlock);
  allocator->deallocate(last, stream);
  recycle(stream);
  use_and_free(512, stream);
  gpu::finish(native(stream));
  ok(hipEventSynchronize(before_last));
  EXPECT_NE(use(kBlock, stream), last);

  start("", {.version = kWithoutIds});
  stream = new_stream();
  const Address old = use_and_free(kBlock, stream);
  recycle(stream);
  for (int round = 0; round < 3; ++round) {
    EXPECT_NE(use(kBlock, stream, Lifetime::kDurable), old);
    gpu::finish(native(stream));
  }
  gpu::finish_all();
  EXPECT_EQ(use(kBlock, stream, Lifetime::kDurable), old);
}

// H8
TEST_F(Hip, WithoutIdsANewStreamDoesNotInheritTheOldOnesWaitForTheDefaultStream) {
  for (const Lifetime lifetime : {Lifetime::kUnknown, Lifetime::kDurable}) {
    start("", {.version = kWithoutIds});
    const Stream stream = new_stream();
    const Address old = allocator->allocate({kBlock, kHip0, stream});
    gpu::launch_touch(nullptr, old, kBlock);
    allocator->deallocate(old, stream);
    recycle(stream);
    EXPECT_NE(use(kBlock, stream, lifetime), old);
    gpu::finish_all();
    EXPECT_EQ(use(kBlock, stream, lifetime), old);
  }
}

// H8
TEST_F(Hip, WithoutIdsAPoolsBlockWaitsForItsWorkFromBeforeTheCaptureThatFreedIt) {
  start("", {.version = kWithoutIds});
  const Stream stream = new_stream();
  const Request request{kBlock, kHip0, stream, 0, allocator->device(kHip0).pools.create()};
  const Address old = allocator->allocate(request);
  gpu::launch_touch(native(stream), old, kBlock);
  ok(hipStreamBeginCapture(native(stream), hipStreamCaptureModeGlobal));
  allocator->deallocate(old, stream);
  end_valid_capture(stream);
  use(512, stream);
  recycle(stream);
  EXPECT_NE(allocator->allocate(request), old);
}

TEST_F(Hip, AStreamWithAnIdOrAPromiseReusesItsBlocksAtOnce) {
  for (const auto& [settings, version] : {std::pair("", 701), {"streams=durable", kWithoutIds}}) {
    start(settings, {.version = version});
    const Stream stream = new_stream();
    const Address block = use_and_free(kBlock, stream);
    EXPECT_EQ(use(kBlock, stream), block);
  }
}

TEST_F(Hip, WithoutIdsAFullDeviceWaitsForTheStreamAndAGraphReusesItsOwnBlocks) {
  start("", {.memory = 3 * kBlock, .version = kWithoutIds});
  const Stream stream = new_stream();
  for (int round = 0; round < 10; ++round) use_and_free(kBlock, stream);

  const Request request{.size = kBlock,
                        .device = kHip0,
                        .stream = stream,
                        .pool = allocator->device(kHip0).pools.create()};
  allocator->release();
  ok(hipStreamBeginCapture(native(stream), hipStreamCaptureModeGlobal));
  const Address block = allocator->allocate(request);
  allocator->deallocate(block, stream);
  EXPECT_EQ(allocator->allocate(request), block);
  end_valid_capture(stream);
}

// H9. A thread that begins after another has ended usually gets its std::thread::id.
TEST_F(Hip, PerThreadStreamsAreDifferentStreams) {
  constexpr Stream kPerThread{2};
  for (const int version : {kWithoutIds, 701}) {
    start("", {.version = version});
    std::array<Address, 2> blocks{};
    for (Address& block : blocks) {
      std::jthread([&] {
        block = use_and_free(kBlock, kPerThread);
        EXPECT_EQ(use_and_free(kBlock, kPerThread), block);
      }).join();
    }
    EXPECT_NE(blocks[0], blocks[1]);
  }
}

TEST_F(Hip, TakesTheLegacyHandleOnReleasesThatDoNotKnowIt) {
  start("", {.version = 502});
  const Event event = backend->create_event(0);
  const Address block = use(kBlock);
  backend->record(0, event, Stream{1});
  EXPECT_FALSE(backend->is_idle(Gate::to_ask_own(), 0, Stream{1}));
  allocator->deallocate(block, Stream{1});
  EXPECT_EQ(use(kBlock), block);
}

// H3
TEST_F(Hip, QueriesNothingBesideAKnownCaptureAndSurvivesARefusalBesideAnUnknownOne) {
  start("", {.faults = {.queries_ignore_capture_mode = true}});
  const Stream captured = new_stream();
  const Stream busy = new_stream();
  const Address pending = use_and_free(kBlock, busy);
  const auto allocate_elsewhere = [&] {
    std::jthread([&] { EXPECT_NE(use(kBlock), pending); }).join();
  };

  allocator->device(kHip0).captures.begin(captured);
  ok(hipStreamBeginCapture(native(captured), hipStreamCaptureModeGlobal));
  allocate_elsewhere();
  end_valid_capture(captured);
  allocator->device(kHip0).captures.end(captured);
  expect_no_violations();

  ok(hipStreamBeginCapture(native(captured), hipStreamCaptureModeGlobal));
  allocate_elsewhere();
  hipGraph_t graph = nullptr;
  EXPECT_EQ(hipStreamEndCapture(native(captured), &graph), hipErrorStreamCaptureInvalidated);
  EXPECT_THAT(gpu::take_violations(), testing::Contains(HasSubstr("hipEventQuery")));
  gpu::finish_all();
  EXPECT_EQ(use(kBlock), pending);
}

TEST_F(Hip, LeavesNoErrorOfItsOwnForTheProgramToFind) {
  for (const int version : {kWithoutIds, 700}) {
    start("", {.devices = 2, .version = version});
    use(kBlock);
    EXPECT_FALSE(backend->is_idle(Gate::to_ask_own(), 0, Stream::kDefault));
    EXPECT_EQ(hipGetLastError(), hipSuccess);
    EXPECT_THAT([&] { backend->allocate_segment(0, 2 * kGiB); }, fails_with(Errc::kOutOfMemory));
    EXPECT_EQ(hipGetLastError(), hipSuccess);
    for (int round = 0; round < 2; ++round) enable_peer(*allocator, kHip0, kHip1);
    EXPECT_EQ(hipGetLastError(), hipSuccess);
  }
  void* none = nullptr;
  EXPECT_EQ(hipMalloc(&none, 2 * kGiB), hipErrorOutOfMemory);
  EXPECT_FALSE(backend->is_idle(Gate::to_ask_own(), 0, Stream::kDefault));
  EXPECT_EQ(hipGetLastError(), hipErrorOutOfMemory);
}

// H4, H6
TEST_F(Hip, KeepsTheCurrentDeviceAndLeavesOthersAlone) {
  for (const char* settings : {"mode=segments", "mode=pages"}) {
    start(settings, {.devices = 2});
    const Address block = allocator->allocate({kBlock, kHip1});
    EXPECT_EQ(backend->current_device(), 0);
    ok(hipSetDevice(1));
    gpu::launch_touch(nullptr, block, kBlock);
    std::jthread([&] {
      allocator->deallocate(block, Stream::kDefault);
      allocator->release();
      EXPECT_EQ(backend->current_device(), 0);
    }).join();
    EXPECT_EQ(gpu::held_bytes(1), 0);
    EXPECT_FALSE(gpu::ever_used(0));
  }
}

TEST_F(Hip, SaysWhenTwoDevicesCannotBePeers) {
  start("", {.devices = 2, .peers = false});
  EXPECT_THAT([&] { enable_peer(*allocator, kHip0, kHip1); },
              fails_with(Errc::kInvalidArgument, "hip:0 has no peer access to hip:1"));
}

TEST_F(Hip, StopsCallingAfterAFatalErrorAndDoesNotCallItOutOfMemory) {
  start();
  const Address block = use(kBlock);
  gpu::poison(hipErrorIllegalAddress);
  EXPECT_THAT([&] { use(4 * kBlock); }, fails_with(Errc::kDriver, "700"));
  const std::uint64_t calls = gpu::calls("hipGetDevice");
  EXPECT_THAT([&] { use(4 * kBlock); }, fails_with(Errc::kDriver, "earlier error 700"));
  allocator->deallocate(block);
  EXPECT_EQ(gpu::calls("hipGetDevice"), calls);
}

// H20
TEST_F(Hip, NamesTheForkInAChild) {
  start();
  const Address block = use(kBlock);
  const pid_t child = fork();
  if (child == 0) {
    allocator->deallocate(block);
    const bool refused =
        testing::Value([&] { use(kBlock); }, fails_with(Errc::kForked)) &&
        testing::Value([&] { backend->free_memory(0); }, fails_with(Errc::kForked, "HIP"));
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Hip, ImportsAPageInTheWayOfEachRelease) {
  for (const int version : {700, 701}) {
    start("", {.version = version});
    const Bytes size = backend->open(0).granularity;
    Sharing& sharing = *backend->sharing();
    const PageHandle page = backend->create_page(0, size);
    const PageHandle imported = sharing.import_page(0, sharing.export_page(0, page));
    const Address base = backend->reserve(0, 2 * size);
    backend->map(0, base, size, page);
    backend->map(0, base + size, size, imported);
    backend->grant(0, base, 2 * size, std::array{0});
    gpu::launch_fill(nullptr, base, size, 9);
    gpu::launch_check(nullptr, base + size, size, 9);
    backend->synchronize(backend->demand_pass(0), 0);
    EXPECT_TRUE(backend->is_idle(Gate::to_ask_own(), 0, Stream::kDefault));
  }
}

// The child is a new program, as a forked one may not use HIP.
TEST_F(Hip, OpensASegmentOfAnotherProcessWithTheFlagOfEachRelease) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  constexpr const char* kHandle = "TALLY_TEST_HIP_HANDLE";
  start();
  if (std::getenv(kHandle) == nullptr) {
    const Address base = backend->allocate_segment(0, kBlock);
    gpu::launch_fill(nullptr, base, kBlock, 9);
    gpu::finish_all();
    std::string text;
    for (const char byte : backend->sharing()->export_segment(0, base)) {
      text += concat(int{byte}, " ");
    }
    setenv(kHandle, text.c_str(), 1);
  }
  const auto receive = [&] {
    std::istringstream text(std::getenv(kHandle));
    std::string handle;
    for (int byte = 0; text >> byte;) handle += static_cast<char>(byte);
    for (const int version : {502, 507, 700}) {
      start("", {.version = version});
      const Address base = backend->sharing()->open_segment(0, handle);
      gpu::launch_check(nullptr, base, kBlock, 9);
      backend->synchronize(backend->demand_pass(0), 0);
      backend->sharing()->close_segment(backend->demand_pass(0), 0, base);
      if (!gpu::take_violations().empty()) std::exit(1);
    }
    std::exit(0);
  };
  EXPECT_EXIT(receive(), testing::ExitedWithCode(0), "");
  unsetenv(kHandle);
  EXPECT_THAT([&] { backend->sharing()->open_segment(0, "short"); },
              fails_with(Errc::kInvalidArgument, "64 bytes, not 5"));
}

}  // namespace
}  // namespace tally::test::hip_job
