// The little that the adapters ask of the vendor's runtime: HIP's in a file that is compiled for
// AMD, and otherwise CUDA's. What is built on it goes in an inline namespace for each, so that a
// program may have files of both kinds. Not for users to include.
#pragma once

#include <tallyalloc/allocator.h>

#if defined(__HIP_PLATFORM_AMD__) || defined(__HIP__)

#include <hip/hip_runtime_api.h>

#define TALLY_DETAIL_VENDOR for_hip

namespace tally {
inline namespace v1 {
namespace detail {

struct HipRuntime {
  using Status = hipError_t;
  using Stream = hipStream_t;
  static constexpr int kType = TALLY_HIP;
  static constexpr Status kSuccess = hipSuccess;
  static constexpr Status kOutOfMemory = hipErrorOutOfMemory;
  static constexpr Status kInvalidValue = hipErrorInvalidValue;
  static constexpr Status kInvalidDevice = hipErrorInvalidDevice;
  static constexpr Status kCapturing = hipErrorStreamCaptureUnsupported;
  static constexpr Status kForked = hipErrorNotInitialized;
  static constexpr Status kUnknown = hipErrorUnknown;

  static Status current_device(int* device) { return hipGetDevice(device); }
  static Status count_devices(int* count) { return hipGetDeviceCount(count); }
  static const char* describe(Status status) { return hipGetErrorName(status); }
};
using Vendor = HipRuntime;

}  // namespace detail
}  // namespace v1
}  // namespace tally

#else

#include <cuda_runtime_api.h>

#define TALLY_DETAIL_VENDOR for_cuda

namespace tally {
inline namespace v1 {
namespace detail {

struct CudaRuntime {
  using Status = cudaError_t;
  using Stream = cudaStream_t;
  static constexpr int kType = TALLY_CUDA;
  static constexpr Status kSuccess = cudaSuccess;
  static constexpr Status kOutOfMemory = cudaErrorMemoryAllocation;
  static constexpr Status kInvalidValue = cudaErrorInvalidValue;
  static constexpr Status kInvalidDevice = cudaErrorInvalidDevice;
  static constexpr Status kCapturing = cudaErrorStreamCaptureUnsupported;
  static constexpr Status kForked = cudaErrorInitializationError;
  static constexpr Status kUnknown = cudaErrorUnknown;

  static Status current_device(int* device) { return cudaGetDevice(device); }
  static Status count_devices(int* count) { return cudaGetDeviceCount(count); }
  static const char* describe(Status status) { return cudaGetErrorName(status); }
};
using Vendor = CudaRuntime;

}  // namespace detail
}  // namespace v1
}  // namespace tally

#endif

namespace tally {
inline namespace v1 {
namespace detail {

template <typename Runtime>
Location current_gpu() {
  int device = 0;
  const typename Runtime::Status status = Runtime::current_device(&device);
  if (status == Runtime::kSuccess) return {Runtime::kType, device};
  throw Failure(TALLY_NO_DEVICE,
                std::string("there is no current GPU: ") + Runtime::describe(status));
}

/// The runtime's own code for a failure of ours.
template <typename Runtime>
typename Runtime::Status vendor_status(tally_status status) {
  if (status == TALLY_OK) return Runtime::kSuccess;
  switch (status) {
    case TALLY_OUT_OF_MEMORY:
      return Runtime::kOutOfMemory;
    case TALLY_INVALID_ARGUMENT:
    case TALLY_INVALID_POINTER:
    case TALLY_BAD_SETTING:
      return Runtime::kInvalidValue;
    case TALLY_CAPTURING:
      return Runtime::kCapturing;
    case TALLY_FORKED:
      return Runtime::kForked;
    case TALLY_NO_DEVICE: {
      // The runtime has other codes for a missing driver, and for no GPU at all.
      int count = 0;
      const typename Runtime::Status cause = Runtime::count_devices(&count);
      return cause != Runtime::kSuccess ? cause : Runtime::kInvalidDevice;
    }
    default:
      return Runtime::kUnknown;
  }
}

}  // namespace detail
}  // namespace v1
}  // namespace tally
