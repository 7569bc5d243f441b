// The runtime calls that a job makes for itself, on the HIP stand-in.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backends/backend.h"
#include "tests/stand_in/hip/control.h"

namespace tally::test::hip_job {

inline void ok(hipError_t result) {
  EXPECT_EQ(result, hipSuccess);
}

inline hipStream_t native(Stream stream) {
  return reinterpret_cast<hipStream_t>(stream);
}

/// On the current device.
inline Stream new_stream() {
  hipStream_t stream = nullptr;
  ok(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  return Stream{reinterpret_cast<std::uintptr_t>(stream)};
}

/// Expects the capture to have stayed valid.
inline void end_valid_capture(Stream stream) {
  hipGraph_t graph = nullptr;
  ASSERT_EQ(hipStreamEndCapture(native(stream), &graph), hipSuccess);
  ok(hipGraphDestroy(graph));
}

inline void expect_no_violations() {
  EXPECT_THAT(stand_in_hip::take_violations(), testing::IsEmpty());
}

}  // namespace tally::test::hip_job
