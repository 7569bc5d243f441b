// The driver calls that a job makes for itself, on the stand-in.
#pragma once

#include <cuda.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backends/backend.h"
#include "tests/stand_in/control.h"

namespace tally::test {

inline void ok(CUresult result) {
  EXPECT_EQ(result, CUDA_SUCCESS);
}

inline CUstream cu(Stream stream) {
  return reinterpret_cast<CUstream>(stream);
}

inline CUcontext use_device(int device) {
  CUcontext context = nullptr;
  ok(cuDevicePrimaryCtxRetain(&context, device));
  ok(cuCtxSetCurrent(context));
  return context;
}

/// On the current device.
inline Stream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  ok(cuStreamCreate(&stream, flags));
  return Stream{reinterpret_cast<std::uintptr_t>(stream)};
}

/// Expects the capture to have stayed valid.
inline void end_valid_capture(Stream stream) {
  CUgraph graph = nullptr;
  ASSERT_EQ(cuStreamEndCapture(cu(stream), &graph), CUDA_SUCCESS);
  ok(cuGraphDestroy(graph));
}

inline void expect_no_violations() {
  EXPECT_THAT(stand_in::take_violations(), testing::IsEmpty());
}

}  // namespace tally::test
