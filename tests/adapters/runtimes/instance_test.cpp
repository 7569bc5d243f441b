// Allocator instances, and the adapters that need no vendor header.
#include <tallyalloc/buffer.h>
#include <tallyalloc/capture.h>
#include <tallyalloc/cub.h>
#include <tallyalloc/pmr.h>
#include <tallyalloc/tag.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <thread>
#include <type_traits>
#include <vector>

#include "tests/adapters/runtimes/on_runtime.h"

namespace runtime_test {

/// In per_thread/.
void* allocate_in_per_thread_file(tally::CachingDeviceAllocator& cache);

namespace {

using tally::Allocator;
using tally::Buffer;
using tally::CaptureScope;
using tally::GraphPool;
using tally::Location;

constexpr Location kGpu = Location::cuda(0);

template <typename Call>
void expect_failure(Call call, tally_status status, const char* text, int line = __builtin_LINE()) {
  try {
    call();
    ADD_FAILURE() << "no failure at line " << line;
  } catch (const tally::Failure& failure) {
    EXPECT_EQ(failure.status(), status) << "at line " << line;
    EXPECT_THAT(failure.what(), testing::HasSubstr(text)) << "at line " << line;
  }
}

using Instance = OnRuntime;

TEST_F(Instance, PausesOnlyItsOwnBlocksOfARegion) {
  const std::array allocators{Allocator("mode=pages"), Allocator("mode=pages")};
  std::vector<Buffer> buffers;
  {
    const tally::RegionScope region("weights", allocators[0]);
    for (const Allocator& it : allocators)
      buffers.emplace_back(4096, Location::host(), nullptr, it);
  }
  EXPECT_EQ(allocators[0].pause("weights"), 4096);
  EXPECT_EQ(allocators[1].figures().paused, 0);
  EXPECT_EQ(allocators[0].resume(), 4096);
  EXPECT_EQ(allocators[0].bring_back(), 0);
  expect_failure([] { tally::RegionScope("weights", Allocator("mode=segments")); },
                 TALLY_DRIVER_ERROR, "a region needs pages");
}

TEST_F(Instance, HasItsOwnSettingsAndLedgerAndLastsAsLongAsAnyHandle) {
  Buffer survivor;
  {
    const Allocator limited("limit=32MiB");
    const Allocator other;
    EXPECT_EQ(stand_in::total_calls(), 0);
    EXPECT_NE(limited, other);
    survivor = Buffer(8 * kBlock, kGpu, nullptr, other);
    EXPECT_THAT([&] { Buffer(8 * kBlock, kGpu, nullptr, limited); },
                testing::ThrowsMessage<std::bad_alloc>(testing::HasSubstr("64.00 MiB")));
    limited.configure("limit=off");
    Buffer(8 * kBlock, kGpu, nullptr, limited).reset();
    EXPECT_EQ(limited.figures().out_of_memory_errors, 1);
    EXPECT_EQ(other.figures(Location::all(TALLY_CUDA)).requested, 8 * kBlock);
    EXPECT_EQ(Allocator::process().figures(kGpu).allocations, 0);
  }
  EXPECT_EQ(stand_in::held_bytes(0), 8 * kBlock);
  survivor.reset();
  EXPECT_EQ(stand_in::outstanding(), stand_in::Outstanding{});
}

TEST_F(Instance, TheProcessWideOneIsThatOfTheCApi) {
  const tally::TagScope tag("runtime");
  const Buffer buffer(1000, Location::host());
  std::uint64_t tagged = 0;
  const auto add = [](const tally_holder* holder, void* sum) {
    if (holder->tag == std::string("runtime")) *static_cast<uint64_t*>(sum) += holder->requested;
  };
  EXPECT_EQ(tally_visit_holders(TALLY_CPU, 0, add, &tagged), TALLY_OK);
  EXPECT_EQ(tagged, 1000);
  EXPECT_EQ(tally_allocator_destroy(Allocator::process().get()), TALLY_INVALID_ARGUMENT);
  EXPECT_EQ(tally::CachingDeviceAllocator(Allocator::process()).allocator(), Allocator::process());
}

TEST_F(Instance, TakesTheEnvironmentsSettingsButNotItsTraceFile) {
  const std::string trace = testing::TempDir() + "instance-" + std::to_string(getpid()) + ".csv";
  setenv("TALLYALLOC_CONF", ("limit=16MiB,trace=" + trace).c_str(), 1);
  const Allocator allocator;
  setenv("TALLYALLOC_CONF", "limt=1", 1);
  expect_failure([] { Allocator(); }, TALLY_BAD_SETTING, "limt");
  unsetenv("TALLYALLOC_CONF");
  EXPECT_THROW(Buffer(4 * kBlock, kGpu, nullptr, allocator), tally::BadAlloc);
  EXPECT_FALSE(std::filesystem::exists(trace));
}

TEST_F(Instance, NamesTheCauseOfBadInput) {
  const Allocator allocator;
  int foreign = 0;
  expect_failure([] { Allocator("mode=page"); }, TALLY_BAD_SETTING, "pages");
  expect_failure([&] { Buffer(1, Location::cuda(3), nullptr, allocator); }, TALLY_NO_DEVICE,
                 "cuda:3");
  expect_failure([&] { allocator.reserve(1, Location::all()); }, TALLY_INVALID_ARGUMENT,
                 "no device type");
  expect_failure([&] { allocator.deallocate(&foreign); }, TALLY_INVALID_POINTER, "foreign");
  expect_failure([&] { allocator.record_stream(&foreign, nullptr); }, TALLY_INVALID_POINTER,
                 "no live block");
  expect_failure([&] { GraphPool(Location::host(), allocator); }, TALLY_INVALID_ARGUMENT, "GPU");
  expect_failure([] { Allocator::borrow(nullptr).release(); }, TALLY_INVALID_ARGUMENT,
                 "allocator is null");
  EXPECT_EQ(tally_allocator_destroy(nullptr), TALLY_OK);
  EXPECT_EQ(tally_pool_destroy(nullptr), TALLY_OK);
}

TEST_F(Instance, WhatIsReservedAheadServesLaterRequestsWithoutBuying) {
  const Allocator allocator;
  cudaStream_t stream = new_stream();
  allocator.reserve(12 * kBlock, kGpu, stream);
  EXPECT_EQ(stand_in::held_bytes(0), 12 * kBlock);
  const std::uint64_t maps = stand_in::calls("cuMemMap");
  {
    const Buffer large(9 * kBlock, kGpu, stream, allocator);
    const Buffer rest(3 * kBlock, kGpu, stream, allocator);
  }
  EXPECT_EQ(stand_in::calls("cuMemMap"), maps);
  allocator.release(kGpu);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_F(Instance, OpensPagesToAPeerOnRequest) {
  stand_in::reset({.devices = 2});
  const Allocator allocator("mode=pages");
  const Buffer buffer(kBlock, kGpu, nullptr, allocator);
  const auto address = reinterpret_cast<CUdeviceptr>(buffer.data());
  EXPECT_FALSE(stand_in::can_access(1, address, kBlock));
  allocator.enable_peer(Location::cuda(1), 0);
  EXPECT_TRUE(stand_in::can_access(1, address, kBlock));
}

TEST_F(Instance, NullIsThePerThreadStreamInAFileCompiledSo) {
  tally::CachingDeviceAllocator cache(2U);
  const auto work = [&] {
    ok(cudaSetDevice(0));
    void* const block = allocate_in_per_thread_file(cache);
    touch(cudaStreamPerThread, block);
    ok(cache.DeviceFree(block));
    return block;
  };
  void* const ours = work();
  std::thread([&] { EXPECT_NE(work(), ours); }).join();

  void* legacy = nullptr;
  ok(cache.DeviceAllocate(&legacy, 8 * kBlock));
  const std::uint64_t records = stand_in::calls("cuEventRecord");
  ok(cache.DeviceFree(legacy));
  EXPECT_EQ(stand_in::calls("cuEventRecord"), records);
}

// ---- Buffer ----

using Buffers = OnRuntime;
static_assert(!std::is_copy_constructible_v<Buffer> && !std::is_copy_assignable_v<Buffer>);
static_assert(std::is_nothrow_move_constructible_v<Buffer>);

TEST_F(Buffers, HaveOneOwnerAndAreFreedOnce) {
  const Allocator allocator;
  std::vector<Buffer> buffers;
  buffers.emplace_back(100, kGpu, nullptr, allocator);
  const char* const first = buffers[0].data<char>();
  buffers.emplace_back(20, Location::host(), nullptr, allocator);
  buffers.emplace_back(0, kGpu, nullptr, allocator);
  EXPECT_EQ(buffers[0].data(), first);
  EXPECT_EQ(buffers[2].data(), nullptr);

  Buffer& same = buffers[0];
  buffers[0] = std::move(same);
  EXPECT_EQ(allocator.figures().requested, 120);
  buffers[0] = std::move(buffers[1]);
  EXPECT_EQ(allocator.figures().requested, 20);
  EXPECT_EQ(std::pair(buffers[0].size(), buffers[0].location().type), std::pair(20UL, +TALLY_CPU));
  EXPECT_EQ(std::pair(buffers[1].size(), buffers[1].data<char>()), (std::pair<size_t, char*>()));
  buffers.clear();
  EXPECT_EQ(allocator.figures().frees, 2);
}

TEST_F(Buffers, ThatOutliveTheirStreamAreNotLost) {
  const Allocator allocator;
  cudaStream_t stream = new_stream();
  Buffer buffer(kBlock, kGpu, stream, allocator);
  touch(stream, buffer.data());
  ok(cudaStreamDestroy(stream));
  buffer.reset();
  allocator.release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
  EXPECT_THAT(stand_in::take_violations(),
              testing::ElementsAre(testing::StartsWith("dead-handle")));
}

TEST_F(Buffers, AreFreedBehindEveryStreamThatTheyWereToldOf) {
  const Allocator allocator;
  cudaStream_t own = new_stream();
  cudaStream_t side = new_stream();
  for (const bool handed_over : {false, true}) {
    Buffer buffer(kBlock, kGpu, own, allocator);
    order_after(side, own);
    touch(side, buffer.data());
    handed_over ? buffer.set_stream(side) : buffer.record_stream(side);
    EXPECT_EQ(buffer.stream(), handed_over ? side : own);
    const void* const block = buffer.data();
    buffer.reset();
    const Buffer next(kBlock, kGpu, own, allocator);
    EXPECT_NE(next.data(), block);
    touch(own, next.data());
  }
}

// ---- Pinned memory ----

using Pinned = OnRuntime;

TEST_F(Pinned, ABlockIsNotRewrittenUnderItsCopy) {
  const Allocator allocator;
  cudaStream_t stream = new_stream();
  tally::PinnedResource pinned(stream, allocator);
  const Buffer target(kMiB, kGpu, stream, allocator);
  {
    const std::pmr::vector<char> source(kMiB, 7, &pinned);
    cudaPointerAttributes attributes{};
    ok(cudaPointerGetAttributes(&attributes, source.data()));
    EXPECT_EQ(attributes.type, cudaMemoryTypeHost);
    ok(cudaMemcpyAsync(target.data(), source.data(), kMiB, cudaMemcpyHostToDevice, stream));
  }
  const std::pmr::vector<char> next(kMiB, 9, &pinned);
  stand_in::launch_check(stream, reinterpret_cast<CUdeviceptr>(target.data()), kMiB, 7);
  ok(cudaStreamSynchronize(stream));
  EXPECT_EQ(allocator.figures(Location::pinned()).requested, kMiB);

  EXPECT_TRUE(pinned == tally::PinnedResource(stream, allocator));
  EXPECT_FALSE(pinned == tally::PinnedResource(nullptr, allocator));
  EXPECT_FALSE(tally::PinnedResource(nullptr, allocator) == tally::HostResource(allocator));
}

// ---- Capture ----

class Capture : public OnRuntime {
 protected:
  void SetUp() override {
    OnRuntime::SetUp();
    stream = new_stream();
  }

  template <typename Work>
  cudaGraphExec_t capture(Work work) {
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t launchable = nullptr;
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphInstantiate(&launchable, graph, 0));
    ok(cudaGraphDestroy(graph));
    return launchable;
  }

  void launch_and_destroy(cudaGraphExec_t graph) {
    ok(cudaGraphLaunch(graph, stream));
    ok(cudaStreamSynchronize(stream));
    ok(cudaGraphExecDestroy(graph));
  }

  static void* use(const Allocator& allocator, cudaStream_t on) {
    const Buffer buffer(kBlock, kGpu, on, allocator);
    touch(on, buffer.data());
    return buffer.data();
  }

  cudaStream_t stream = nullptr;
};
static_assert(!std::is_constructible_v<CaptureScope, GraphPool, cudaStream_t>);

TEST_F(Capture, AGraphKeepsItsFreedBlocksUntilItsPoolGoes) {
  const Allocator allocator("release_threshold=1");
  std::optional<GraphPool> pool(std::in_place, kGpu, allocator);
  cudaStream_t fork = new_stream();
  std::vector<void*> captured;
  cudaGraphExec_t graph = nullptr;
  {
    const CaptureScope scope(*pool, stream);
    graph = capture([&] {
      captured.push_back(use(allocator, stream));
      std::thread([&] {
        ok(cudaSetDevice(0));
        EXPECT_EQ(use(allocator, stream), captured[0]);
      }).join();
      order_after(fork, stream);
      captured.push_back(use(allocator, fork));
      order_after(stream, fork);
    });
    EXPECT_EQ(allocator.figures().releases, 0);
  }
  EXPECT_EQ(allocator.figures().releases, 1);
  allocator.configure("release_threshold=off");
  EXPECT_THAT(captured, testing::Not(testing::Contains(use(allocator, stream))));
  allocator.release();
  EXPECT_GE(stand_in::held_bytes(0), 2 * kBlock);
  launch_and_destroy(graph);
  pool.reset();
  // A stream that was forked into a capture may be gone by now, so it has to be named again.
  allocator.reserve(1, kGpu, fork);
  allocator.release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_F(Capture, AnotherThreadsOwnWorkStaysOutOfThePool) {
  const Allocator allocator;
  const GraphPool pool(kGpu, allocator);
  cudaStream_t other = new_stream();
  {
    const CaptureScope scope(pool, stream);
    std::thread([&] {
      ok(cudaSetDevice(0));
      use(allocator, other);
    }).join();
  }
  allocator.release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_F(Capture, IsServedWithoutAScopeToo) {
  tally::CachingDeviceAllocator cache;
  const GraphPool pool(kGpu, cache.allocator());
  void* block = nullptr;
  launch_and_destroy(capture([&] {
    ok(cache.DeviceAllocate(&block, kBlock, stream));
    touch(stream, block);
    ok(cache.DeviceFree(block));
  }));
  const CaptureScope scope(pool, stream);
  launch_and_destroy(capture([&] {
    ok(cache.DeviceAllocate(&block, kBlock, stream));
    touch(stream, block);
    ok(cache.DeviceFree(block));
  }));
}

TEST_F(Capture, MisuseOfAPoolIsRefusedAndChangesNothing) {
  const Allocator allocator;
  const GraphPool pool(kGpu, allocator);
  EXPECT_EQ(tally_pool_end_capture(pool.get()), TALLY_INVALID_ARGUMENT);
  stand_in::fail_call("cuStreamIsCapturing", 1, CUDA_ERROR_UNKNOWN);
  expect_failure([&] { CaptureScope(pool, stream); }, TALLY_DRIVER_ERROR, "cuStreamIsCapturing");

  const CaptureScope scope(pool, stream);
  expect_failure([&] { CaptureScope(pool, stream); }, TALLY_CAPTURING, "already");
  EXPECT_EQ(tally_pool_destroy(pool.get()), TALLY_CAPTURING);
  EXPECT_EQ(tally_allocator_destroy(allocator.get()), TALLY_INVALID_ARGUMENT);
  std::thread([&] {
    EXPECT_EQ(tally_pool_end_capture(pool.get()), TALLY_INVALID_ARGUMENT);
  }).join();
  launch_and_destroy(capture([&] { use(allocator, stream); }));
}

}  // namespace
}  // namespace runtime_test
