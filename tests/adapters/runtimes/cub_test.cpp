// tally::CachingDeviceAllocator, beside CUB's own.
#include <tallyalloc/cub.h>

#include <cmath>
#include <cstdlib>
#include <cub/util_allocator.cuh>
#include <optional>
#include <thread>
#include <vector>

#include "tests/adapters/runtimes/on_runtime.h"

namespace runtime_test {
namespace {

using testing::HasSubstr;

// ---- One body for both types ----

template <typename Cache>
class EitherCache : public OnRuntime {
 protected:
  static void* allocate(Cache& cache, std::size_t size, cudaStream_t stream = nullptr) {
    void* block = nullptr;
    ok(cache.DeviceAllocate(&block, size, stream));
    return block;
  }
};

using Caches = testing::Types<cub::CachingDeviceAllocator, tally::CachingDeviceAllocator>;
TYPED_TEST_SUITE(EitherCache, Caches);

TYPED_TEST(EitherCache, HasTheSameConstantsAndDefaultsAndStartsNoDriver) {
  EXPECT_EQ(TypeParam::INVALID_BIN, ~0U);
  EXPECT_EQ(TypeParam::INVALID_SIZE, ~std::size_t{0});
  EXPECT_EQ(TypeParam::INVALID_DEVICE_ORDINAL, -1);
  const TypeParam plain;
  EXPECT_EQ(std::tuple(plain.bin_growth, plain.min_bin, plain.max_bin), std::tuple(8, 3, 7));
  EXPECT_EQ(plain.max_cached_bytes, 6 * kMiB - 1);
  EXPECT_FALSE(plain.skip_cleanup);
  TypeParam binned(2U);
  EXPECT_EQ(std::tuple(binned.min_bin, binned.max_bin), std::tuple(1, TypeParam::INVALID_BIN));
  EXPECT_EQ(binned.max_cached_bytes, TypeParam::INVALID_SIZE);
  ok(binned.SetMaxCachedBytes(5));
  EXPECT_EQ(binned.max_cached_bytes, 5);
  ok(binned.FreeAllCached());
  EXPECT_EQ(stand_in::total_calls(), 0);
}

TYPED_TEST(EitherCache, ReusesAtOnceOnOneStreamAndOnAnotherOnlyAfterTheWork) {
  TypeParam cache(2U, 9U);
  cudaStream_t first = new_stream();
  cudaStream_t second = new_stream();
  void* const block = this->allocate(cache, kBlock, first);
  touch(first, block);
  ok(cache.DeviceFree(block));
  ASSERT_EQ(this->allocate(cache, kBlock, first), block);
  ok(cache.DeviceFree(block));

  void* const other = this->allocate(cache, kBlock, second);
  EXPECT_NE(other, block);
  touch(second, other);
  const std::uint64_t held = stand_in::held_bytes(0);
  ok(cudaStreamSynchronize(first));
  void* const third = this->allocate(cache, kBlock, second);
  touch(second, third);
  EXPECT_EQ(stand_in::held_bytes(0), held);
  ok(cache.DeviceFree(other));
  ok(cache.DeviceFree(third));
  ok(cudaStreamSynchronize(second));
}

TYPED_TEST(EitherCache, CountsLiveAndFreeBytesOfEachDevice) {
  stand_in::reset({.devices = 2});
  ok(cudaSetDevice(1));
  TypeParam cache(2U, 9U);
  void* const here = this->allocate(cache, 32 * kMiB);
  void* there = nullptr;
  ok(cache.DeviceAllocate(0, &there, 16 * kMiB));
  int current = 0;
  ok(cudaGetDevice(&current));
  EXPECT_EQ(current, 1);
  EXPECT_EQ(cache.cached_bytes[0].live, 16 * kMiB);
  EXPECT_EQ(cache.cached_bytes.at(1).live, 32 * kMiB);

  const typename TypeParam::GpuCachedBytes before = cache.cached_bytes;
  ok(cache.DeviceFree(0, there));
  ok(cache.DeviceFree(TypeParam::INVALID_DEVICE_ORDINAL, here));
  EXPECT_EQ(before.at(0).live, 16 * kMiB);
  std::vector<std::tuple<int, std::size_t, std::size_t>> seen;
  for (const auto& [device, bytes] : cache.cached_bytes) {
    seen.emplace_back(device, bytes.live, bytes.free);
  }
  EXPECT_THAT(seen, testing::ElementsAre(std::tuple(0, 0, 16 * kMiB), std::tuple(1, 0, 32 * kMiB)));

  ok(cache.FreeAllCached());
  EXPECT_EQ(cache.cached_bytes[1].free, 0);
  EXPECT_EQ(stand_in::held_bytes(0) + stand_in::held_bytes(1), 0);
}

TYPED_TEST(EitherCache, EachInstanceHasItsOwnLimitAndMemory) {
  constexpr std::size_t kLarge = 16 * kMiB;
  TypeParam tight(2U, 9U, TypeParam::INVALID_BIN, kLarge);
  std::optional<TypeParam> loose(std::in_place, 2U, 9U);
  for (TypeParam* const cache : {&tight, &*loose}) {
    const std::vector blocks{this->allocate(*cache, kLarge), this->allocate(*cache, kLarge),
                             this->allocate(*cache, kLarge)};
    for (void* const block : blocks) ok(cache->DeviceFree(block));
  }
  EXPECT_EQ(tight.cached_bytes[0].free, kLarge);
  EXPECT_EQ(loose->cached_bytes[0].free, 3 * kLarge);

  ok(tight.SetMaxCachedBytes(0));
  ok(tight.DeviceFree(this->allocate(tight, kLarge)));
  EXPECT_EQ(tight.cached_bytes[0].free, 0);
  ok(tight.SetMaxCachedBytes(TypeParam::INVALID_SIZE));
  ok(tight.DeviceFree(this->allocate(tight, 2 * kLarge)));
  EXPECT_EQ(tight.cached_bytes[0].free, 2 * kLarge);

  ok(tight.FreeAllCached());
  EXPECT_EQ(stand_in::held_bytes(0), 3 * kLarge);
  loose.reset();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TYPED_TEST(EitherCache, GivesTheSameErrorsAndRecovers) {
  TypeParam cache(2U, 9U);
  void* block = &cache;
  EXPECT_EQ(cache.DeviceAllocate(&block, 2048 * kMiB), cudaErrorMemoryAllocation);
  EXPECT_EQ(block, nullptr);
  EXPECT_EQ(cache.DeviceAllocate(5, &block, kMiB), cudaErrorInvalidDevice);
  // CUB's makes the driver see the bad ordinal.
  stand_in::take_violations();
  cudaGetLastError();

  ok(cache.DeviceFree(this->allocate(cache, 512 * kMiB)));
  ok(cache.DeviceFree(this->allocate(cache, 1024 * kMiB)));
  void* const empty = this->allocate(cache, 0);
  EXPECT_NE(empty, nullptr);
  ok(cache.DeviceFree(empty));
}

// ---- Ours alone ----

using Cache = tally::CachingDeviceAllocator;
using OurCache = EitherCache<Cache>;

// CUB's would race here: it offers a freed block to other threads before it records the event.
TEST_F(OurCache, ServesThreadsAtOnce) {
  Cache cache(2U, 9U);
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&cache] {
        cudaStream_t stream = new_stream();
        for (std::size_t size = 1000; size < kBlock; size += size / 4) {
          void* const block = allocate(cache, size, stream);
          touch(stream, block, size);
          ok(cache.DeviceFree(block));
        }
        ok(cudaStreamSynchronize(stream));
      });
    }
  }
  EXPECT_EQ(cache.cached_bytes[0].live, 0);
  EXPECT_EQ(cache.cached_bytes[0].free, stand_in::held_bytes(0));
}

TEST_F(OurCache, RefusesToFreeWhatIsNotItsLiveBlock) {
  Cache cache;
  Cache other;
  void* const block = allocate(cache, kMiB);
  EXPECT_EQ(other.DeviceFree(block), cudaErrorInvalidValue);
  EXPECT_THAT(tally_last_error(), HasSubstr("not in this allocator's memory"));
  EXPECT_EQ(cache.cached_bytes[0].live, kMiB);
  ok(cache.DeviceFree(block));
  EXPECT_EQ(cache.DeviceFree(block), cudaErrorInvalidValue);
  EXPECT_THAT(tally_last_error(), HasSubstr("double free"));
  ok(cache.DeviceFree(nullptr));
  EXPECT_EQ(cache.DeviceAllocate(nullptr, kMiB), cudaErrorInvalidValue);
}

TEST_F(OurCache, AWarmCallOnTheDefaultStreamReachesNoDriver) {
  Cache cache(2U);
  ok(cache.DeviceFree(allocate(cache, kMiB)));
  const std::uint64_t calls = stand_in::total_calls();
  void* block = nullptr;
  ok(cache.DeviceAllocate(0, &block, kMiB));
  ok(cache.DeviceFree(block));
  EXPECT_EQ(stand_in::total_calls(), calls);
}

TEST_F(OurCache, ALimitNeverUnmapsUnderQueuedWork) {
  Cache cache;
  cudaStream_t stream = new_stream();
  void* const block = allocate(cache, 8 * kBlock, stream);
  touch(stream, block, 8 * kBlock);
  ok(cache.DeviceFree(block));
  EXPECT_EQ(stand_in::held_bytes(0), 8 * kBlock);
  ok(cudaStreamSynchronize(stream));
  ok(cache.DeviceFree(allocate(cache, 1, stream)));
  EXPECT_LE(stand_in::held_bytes(0), 6 * kMiB);
}

TEST_F(OurCache, PeersReachItsBlocksAsTheyReachCudaMallocs) {
  stand_in::reset({.devices = 2});
  Cache cache;
  void* const block = allocate(cache, kBlock);
  ok(cudaSetDevice(1));
  ok(cudaDeviceEnablePeerAccess(0, 0));
  EXPECT_TRUE(stand_in::can_access(1, reinterpret_cast<CUdeviceptr>(block), kBlock));
  ok(cache.DeviceFree(block));
}

TEST_F(OurCache, AStaticOneEndsCleanlyAndSkipCleanupCallsNothing) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static Cache outlives_the_driver;
    ok(outlives_the_driver.DeviceFree(allocate(outlives_the_driver, kMiB)));
    std::optional<Cache> skipping(std::in_place, true);
    ok(skipping->DeviceFree(allocate(*skipping, kMiB)));
    stand_in::shut_down();
    skipping.reset();
    std::exit(HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "^$");
}

TEST_F(OurCache, TemporaryStorageIsSizedThenFreedBehindTheWork) {
  Cache cache(2U);
  cudaStream_t stream = new_stream();
  std::vector<void*> given;
  const auto algorithm = [&](void* storage, std::size_t& bytes) {
    given.push_back(storage);
    if (storage != nullptr) touch(stream, storage, bytes);
    bytes = kBlock;
    return cudaSuccess;
  };
  ok(tally::with_temporary_storage(cache, stream, algorithm));
  EXPECT_THAT(given, testing::ElementsAre(nullptr, testing::NotNull()));
  EXPECT_EQ(cache.allocator().figures().peak_requested, kBlock);
  EXPECT_EQ(cache.cached_bytes[0].live, 0);
  void* const next = allocate(cache, kBlock);
  touch(nullptr, next);
  ok(cache.DeviceFree(next));
}

TEST_F(OurCache, TemporaryStorageIsNotLostToAFailure) {
  Cache cache;
  int calls = 0;
  const auto run = [&](std::size_t size, auto second_call) {
    calls = 0;
    return tally::with_temporary_storage(cache, nullptr, [&](void* storage, std::size_t& bytes) {
      ++calls;
      bytes = size;
      return storage == nullptr ? cudaSuccess : second_call();
    });
  };
  EXPECT_EQ(run(0, [] { return cudaErrorLaunchFailure; }), cudaErrorLaunchFailure);
  EXPECT_EQ(run(2048 * kMiB, [] { return cudaSuccess; }), cudaErrorMemoryAllocation);
  EXPECT_EQ(calls, 1);
  EXPECT_THROW(run(kMiB, []() -> cudaError_t { throw std::range_error(""); }), std::range_error);
  EXPECT_EQ(cache.cached_bytes[0].live, 0);
}

}  // namespace
}  // namespace runtime_test
