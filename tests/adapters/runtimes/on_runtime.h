// For tests of the public C++ headers on the stand-in runtime. Any misuse of the driver fails them.
#pragma once

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>

#include "tests/stand_in/control.h"

namespace runtime_test {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kBlock = 8 * kMiB;

class OnRuntime : public testing::Test {
 protected:
  void SetUp() override { stand_in::reset(); }
  void TearDown() override {
    cudaGetLastError();
    stand_in::finish_all();
    EXPECT_THAT(stand_in::take_violations(), testing::IsEmpty());
  }
};

inline void ok(cudaError_t status, int line = __builtin_LINE()) {
  EXPECT_EQ(status, cudaSuccess) << "at line " << line;
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

/// Queues a kernel that writes the block. It stays unfinished until something waits for it.
inline void touch(cudaStream_t stream, const void* block, std::size_t size = kBlock) {
  stand_in::launch_touch(stream, reinterpret_cast<CUdeviceptr>(block), size);
}

inline void order_after(cudaStream_t later, cudaStream_t earlier) {
  cudaEvent_t event = nullptr;
  ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  ok(cudaEventRecord(event, earlier));
  ok(cudaStreamWaitEvent(later, event, 0));
  ok(cudaEventDestroy(event));
}

}  // namespace runtime_test
