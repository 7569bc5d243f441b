// The public C++ headers in a program for AMD, on the stand-in HIP runtime.
#include "tests/stand_in/hip/control.h"
// After it, so that HIP's functions are declared as the stand-in declares them.
#include <gtest/gtest.h>
#include <tallyalloc/buffer.h>
#include <tallyalloc/capture.h>
#include <tallyalloc/cub.h>
#include <tallyalloc/pmr.h>

namespace {

constexpr std::size_t kSize = std::size_t{16} << 20;

class OnAmd : public testing::Test {
 protected:
  void SetUp() override {
    stand_in_hip::reset({.devices = 2});
    ASSERT_EQ(hipSetDevice(1), hipSuccess);
    ASSERT_EQ(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), hipSuccess);
  }
  void TearDown() override {
    EXPECT_EQ(stand_in_hip::take_violations(), std::vector<std::string>{});
  }

  static void touch(hipStream_t on, void* block) {
    stand_in_hip::launch_touch(on, reinterpret_cast<std::uintptr_t>(block), kSize);
  }

  hipStream_t stream = nullptr;
};

TEST_F(OnAmd, TheCubClassTakesHipsStreamsAndGivesItsErrors) {
  tally::CachingDeviceAllocator cache(2U);
  const auto algorithm = [&](void* storage, std::size_t& bytes) {
    bytes = kSize;
    if (storage != nullptr) touch(stream, storage);
    return hipSuccess;
  };
  EXPECT_EQ(tally::with_temporary_storage(cache, stream, algorithm), hipSuccess);
  EXPECT_EQ(cache.cached_bytes[1].free, kSize);
  EXPECT_EQ(stand_in_hip::held_bytes(1), kSize);

  void* block = nullptr;
  EXPECT_EQ(cache.DeviceAllocate(&block, kSize), hipSuccess);
  touch(nullptr, block);
  EXPECT_EQ(cache.DeviceFree(block), hipSuccess);
  EXPECT_EQ(cache.DeviceFree(block), hipErrorInvalidValue);
  EXPECT_EQ(cache.DeviceAllocate(&block, 128 * kSize), hipErrorOutOfMemory);
  EXPECT_EQ(cache.DeviceAllocate(2, &block, kSize), hipErrorInvalidDevice);
  EXPECT_EQ(cache.FreeAllCached(), hipSuccess);
  EXPECT_EQ(stand_in_hip::held_bytes(1), 0);
  EXPECT_FALSE(stand_in_hip::ever_used(0));
}

TEST_F(OnAmd, BuffersPoolsAndPinnedMemoryWork) {
  const tally::Allocator allocator;
  tally::PinnedResource pinned(stream, allocator);
  const std::pmr::vector<char> staging(kSize, &pinned);
  EXPECT_EQ(stand_in_hip::pinned_bytes(), kSize);

  const tally::GraphPool pool(tally::Location::hip(1), allocator);
  hipGraph_t graph = nullptr;
  {
    const tally::CaptureScope scope(pool, stream);
    ASSERT_EQ(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
    touch(stream, tally::Buffer(kSize, tally::Location::hip(1), stream, allocator).data());
    ASSERT_EQ(hipStreamEndCapture(stream, &graph), hipSuccess);
  }
  allocator.release();
  EXPECT_EQ(stand_in_hip::held_bytes(1), kSize);
  EXPECT_EQ(hipGraphDestroy(graph), hipSuccess);
}

}  // namespace
