// Pauses and overflow under queued work, graphs, other threads and other processes.
#include <atomic>

#include "allocator/pausing.h"
#include "allocator/peers.h"
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

const std::string kRegion = "region";

class Relocation : public OnCuda {
 protected:
  Address filled(Bytes size, std::uint8_t value, Stream stream = Stream::kDefault,
                 Region region = &kRegion) {
    const Address block =
        allocator->allocate({.size = size, .device = kCuda0, .stream = stream, .region = region});
    stand_in::launch_fill(cu(stream), block, size, value);
    return block;
  }
};

TEST_P(Relocation, APauseWaitsForUnknownStreamsAndForPeers) {
  start("", {.devices = 2});
  enable_peer(*allocator, kCuda1, kCuda0);
  const std::array blocks{filled(kBlock, 1), filled(1000, 1), filled(5 * kMiB, 1)};
  stand_in::finish_all();
  stand_in::launch_fill(cu(new_stream()), blocks[1], 1000, 2);
  use_device(1);
  const Stream on_peer = new_stream();
  stand_in::launch_fill(cu(on_peer), blocks[2], 5 * kMiB, 3);
  use_device(0);

  pause(*allocator, &kRegion, true);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
  EXPECT_EQ(stand_in::pinned_bytes(), kBlock + 1024 + 5 * kMiB) << "only live bytes are copied";
  resume(*allocator, &kRegion);
  EXPECT_EQ(stand_in::pinned_bytes(), 0);
  stand_in::launch_check(cu(new_stream()), blocks[0], kBlock, 1);
  stand_in::launch_check(cu(new_stream()), blocks[1], 1000, 2);
  use_device(1);
  stand_in::launch_check(cu(on_peer), blocks[2], 5 * kMiB, 3);
}

TEST_P(Relocation, TheStandInFaultsATouchOfPausedMemory) {
  start();
  const Address block = filled(kBlock, 1);
  pause(*allocator, &kRegion, false);
  stand_in::launch_touch(nullptr, block, 1);
  EXPECT_THAT(stand_in::take_violations(), testing::ElementsAre(testing::StartsWith("access")));
}

TEST_P(Relocation, AGraphFaultsDuringAPauseAndReplaysAfterIt) {
  start("", {.graphs_keep_pages = false});
  const Address block = filled(kBlock, 1);
  CUstream stream = cu(new_stream());
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  ok(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  stand_in::launch_fill(stream, block, kBlock, 2);
  ok(cuStreamEndCapture(stream, &graph));
  ok(cuGraphInstantiateWithFlags(&executable, graph, 0));
  pause(*allocator, &kRegion, false);
  EXPECT_EQ(cuGraphLaunch(executable, stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THAT(stand_in::take_violations(), testing::ElementsAre(testing::StartsWith("graph")));
  resume(*allocator, &kRegion);
  ok(cuGraphLaunch(executable, stream));
  stand_in::launch_check(stream, block, kBlock, 2);
}

TEST_P(Relocation, CopyingOverlapsMapping) {
  start();
  allocator->allocate({.size = 260 * kMiB, .device = kCuda0, .region = &kRegion});
  std::string order;
  stand_in::decide_calls([&](std::string_view name) {
    const char letter = name == "cuMemcpyAsync"                      ? 'c'
                        : name == "cuMemMap" || name == "cuMemUnmap" ? 'm'
                        : name == "cuCtxSynchronize"                 ? 'w'
                                                                     : '\0';
    if (letter != '\0' && !order.ends_with(letter)) order += letter;
    return CUDA_SUCCESS;
  });
  pause(*allocator, &kRegion, true);
  EXPECT_EQ(std::exchange(order, ""), "wcwcmwm");
  resume(*allocator, &kRegion);
  EXPECT_EQ(order, "mcmcw");
  stand_in::decide_calls({});
}

TEST_P(Relocation, TheHostCopyOfFreedBlocksGoesAtTheNextRelease) {
  start();
  const Address block = filled(kBlock, 1);
  pause(*allocator, &kRegion, true);
  allocator->deallocate(block);
  allocator->release();
  const stand_in::Outstanding left = stand_in::outstanding();
  EXPECT_EQ(left.segments + left.reservations + left.handles, 0);
}

TEST_P(Relocation, APauseForWhichTheDriverWillNotPinChangesNothing) {
  start("", {.host_memory = kBlock});
  const Address block = filled(2 * kBlock, 7);
  EXPECT_THAT([&] { pause(*allocator, nullptr, true); },
              fails_with(Errc::kOutOfMemory, "Nothing was paused"));
  stand_in::launch_check(nullptr, block, 2 * kBlock, 7);
}

TEST_P(Relocation, NoneDisturbsACaptureOnAnyDevice) {
  start("", {.devices = 2});
  filled(kBlock, 1);
  pause(*allocator, &kRegion, true);
  use_device(1);
  const Stream stream = new_stream();
  allocator->device(kCuda1).captures.begin(stream);
  ok(cuStreamBeginCapture(cu(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_THAT([&] { pause(*allocator, nullptr, true); },
              fails_with(Errc::kCapturing, "cannot pause"));
  EXPECT_THAT([&] { resume(*allocator, nullptr); }, fails_with(Errc::kCapturing, "cannot resume"));
  EXPECT_EQ(bring_back(*allocator), 0);
  end_valid_capture(stream);
  allocator->device(kCuda1).captures.end(stream);
  EXPECT_EQ(resume(*allocator, nullptr), kBlock);
}

TEST_P(Relocation, ALibrarysPastCaptureDoesNotStandInTheWay) {
  start();
  const Address block = filled(kBlock, 1);
  const Stream stream = new_stream();
  ok(cuStreamBeginCapture(cu(stream), CU_STREAM_CAPTURE_MODE_RELAXED));
  allocator->allocate({kMiB, kCuda0, stream});
  CUgraph graph = nullptr;
  ok(cuStreamEndCapture(cu(stream), &graph));
  EXPECT_EQ(pause(*allocator, &kRegion, true).moved, kBlock);
  resume(*allocator, &kRegion);
  stand_in::launch_check(nullptr, block, kBlock, 1);
  ok(cuGraphDestroy(graph));
}

TEST_P(Relocation, MemoryThatIsOpenElsewhereIsNotPausedAndPausedMemoryIsNotOpened) {
  start();
  const Address block = filled(kBlock, 1);
  const PageRun run = export_block(*allocator, block).pages;
  const auto open = [&] {
    allocator->device(kCuda0).imports.open_pages("key", run.size, [&](const PageSink& sink) {
      allocator->device(run.device).exports.supply(run, sink);
    });
  };
  open();
  EXPECT_THAT([&] { pause(*allocator, nullptr, true); },
              fails_with(Errc::kInvalidArgument, "memory of the region 'region' open"));
  allocator->device(kCuda0).imports.remove_user("key");
  EXPECT_EQ(pause(*allocator, nullptr, true).moved, kBlock);
  EXPECT_THAT(open, fails_with(Errc::kInvalidPointer, "freed or paused"));
  EXPECT_THAT([&] { export_block(*allocator, block); },
              fails_with(Errc::kInvalidArgument, "resume it first"));
}

TEST_P(Relocation, OtherThreadsGoOnAllocatingAndFreePausedBlocks) {
  start();
  std::vector<Address> doomed(200);
  for (Address& block : doomed) block = filled(20 * kKiB, 2);
  const Address kept = filled(3 * kMiB, 9);
  std::atomic<bool> done = false;
  const std::jthread other = on_thread([&] {
    const Stream stream = new_stream();
    for (const Address block : doomed) {
      const Address own = filled(block % (3 * kMiB) + 1, 5, stream, nullptr);
      allocator->deallocate(block);
      stand_in::launch_check(cu(stream), own, 1, 5);
      allocator->deallocate(own);
    }
    done = true;
  });
  for (int round = 0; round < 5 || !done; ++round) {
    pause(*allocator, &kRegion, true);
    resume(*allocator, &kRegion);
    stand_in::launch_check(nullptr, kept, 3 * kMiB, 9);
  }
}

TEST_P(Relocation, AnOverflowedBlockKeepsItsContentsOnTheWayBack) {
  start("overflow=64MiB", {.memory = 2 * kBlock});
  const Address filler = use(2 * kBlock);
  const Stream side = new_stream();
  const Address large = filled(kBlock + 1000, 4, side, nullptr);
  const Address small = filled(1000, 5);
  EXPECT_EQ(stand_in::pinned_bytes(), kBlock + 4 * kMiB);
  EXPECT_THAT([&] { export_block(*allocator, large); },
              fails_with(Errc::kInvalidArgument, "bring it back first"));
  allocator->deallocate(filler);
  EXPECT_EQ(bring_back(*allocator), kBlock + 2048);
  EXPECT_EQ(stand_in::pinned_bytes(), 0);
  stand_in::launch_check(cu(side), large, kBlock + 1000, 4);
  EXPECT_EQ(pause(*allocator, &kRegion, true).moved, 1024) << "it has stayed in its region";
  resume(*allocator, nullptr);
  stand_in::launch_check(nullptr, small, 1000, 5);
}

TEST_P(Relocation, HostPagesComeFromAnotherNumaNodeWhenTheNearestIsFull) {
  start("overflow=1GiB,limit=16MiB", {.host_memory = 128 * kMiB, .numa_nodes = 2});
  use(48 * kMiB);
  use(48 * kMiB);
  EXPECT_EQ(tally().overflowed, 96 * kMiB);
  EXPECT_THAT([&] { use(20 * kMiB); }, fails_with(Errc::kOutOfMemory, "did not help"));
}

TEST_P(Relocation, APauseThatCannotEvenBeUndoneLosesNothing) {
  start();
  const Address block = filled(kBlock, 7);
  int unmapped = 0;
  stand_in::decide_calls([&](std::string_view name) {
    const bool fails = name == "cuMemMap" || (name == "cuMemUnmap" && ++unmapped > 1);
    return fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
  });
  EXPECT_THAT([&] { pause(*allocator, &kRegion, false); },
              fails_with(Errc::kDriver, "failed to undo"));
  stand_in::decide_calls({});
  resume(*allocator, &kRegion);
  stand_in::launch_check(nullptr, block, kBlock, 7);
}

TEST_P(Relocation, HostPagesAreUsedOnlyAfterATrial) {
  const std::pair<stand_in::Config, const char*> machines[] = {
      {{.host_pages = false}, "does not support host pages"},
      {{.host_pages_blocked = true}, "the trial of a host page failed"},
      {{.driver_version = 12010}, "need a driver for CUDA 12.2"},
      {{.broken = stand_in::Broken::kHostPages}, "could not read back"}};
  for (const auto& [config, cause] : machines) {
    start("overflow=64MiB,limit=16MiB", config);
    EXPECT_THAT([&] { use(2 * kBlock); }, fails_with(Errc::kOutOfMemory, cause));
  }
  start("overflow=64MiB,limit=16MiB", {.driver_version = 12040});
  use(2 * kBlock);
  EXPECT_EQ(tally().overflowed, 2 * kBlock)
      << "that driver has host pages, but no attribute for them";
}

TALLY_WITH_PAGES(Relocation);

}  // namespace
}  // namespace tally::test
