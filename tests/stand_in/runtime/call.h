// The stand-in libcudart.so.13: the CUDA runtime as a thin layer over the stand-in driver, so that
// the driver's rules apply to a program such as PyTorch. Run one with
//   LD_PRELOAD=DIR/libcudart.so.13 LD_LIBRARY_PATH=DIR
// Kernels are queued but do nothing. What is not modelled returns cudaErrorNotSupported.
// Invariant: its only state is thread-local and has no destructor, so calls work during exit.
// Lock: none; the driver takes its own.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "tests/stand_in/control.h"
#include "tests/stand_in/runtime_support.h"

namespace stand_in::runtime {

// Keeps a failure as the thread's last error.
cudaError_t report(cudaError_t error);

// The two APIs number their errors alike.
inline cudaError_t report(CUresult result) {
  return report(static_cast<cudaError_t>(result));
}

// Runs the steps up to the first that fails.
template <class... Steps>
CUresult in_turn(const Steps&... steps) {
  CUresult result = CUDA_SUCCESS;
  static_cast<void>((((result = steps()) == CUDA_SUCCESS) && ...));
  return result;
}

// For the calls that start the driver but create no context.
template <class... Steps>
cudaError_t with_driver(const Steps&... steps) {
  return report(in_turn([] { return is_initialised() ? CUDA_SUCCESS : cuInit(0); }, steps...));
}

// For all others. On a thread that has chosen no device, they create device 0's context.
template <class... Steps>
cudaError_t with_context(const Steps&... steps) {
  return with_driver(runtime_support::bind_context, steps...);
}

inline CUresult valid_if(bool holds) {
  return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace stand_in::runtime
