// Each thread's last error, and what errors are called.
#include <utility>

#include "tests/stand_in/runtime/call.h"

namespace stand_in::runtime {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

struct Wording {
  cudaError_t error;
  const char* name;
  const char* text;
};

Wording wording_of(cudaError_t error) {
#define WORDED(code, text) {code, #code, text}
  static constexpr Wording kWordings[] = {
      WORDED(cudaSuccess, "no error"),
      WORDED(cudaErrorInvalidValue, "invalid argument"),
      WORDED(cudaErrorMemoryAllocation, "out of memory"),
      WORDED(cudaErrorInitializationError, "initialization error"),
      WORDED(cudaErrorCudartUnloading, "driver shutting down"),
      WORDED(cudaErrorInvalidConfiguration, "invalid launch configuration"),
      WORDED(cudaErrorInvalidPitchValue, "invalid pitch"),
      WORDED(cudaErrorInvalidMemcpyDirection, "invalid copy direction"),
      WORDED(cudaErrorMissingConfiguration, "the launch was not configured"),
      WORDED(cudaErrorNoDevice, "no CUDA-capable device is detected"),
      WORDED(cudaErrorInvalidDevice, "invalid device ordinal"),
      WORDED(cudaErrorDeviceUninitialized, "invalid device context"),
      WORDED(cudaErrorECCUncorrectable, "uncorrectable ECC error"),
      WORDED(cudaErrorPeerAccessUnsupported, "these devices have no peer access"),
      WORDED(cudaErrorInvalidResourceHandle, "invalid resource handle"),
      WORDED(cudaErrorIllegalState, "not possible in the present state"),
      WORDED(cudaErrorSymbolNotFound, "not found"),
      WORDED(cudaErrorNotReady, "device not ready"),
      WORDED(cudaErrorIllegalAddress, "an illegal memory access was encountered"),
      WORDED(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
      WORDED(cudaErrorContextIsDestroyed, "context is destroyed"),
      WORDED(cudaErrorAssert, "device-side assert triggered"),
      WORDED(cudaErrorHostMemoryAlreadyRegistered, "the memory is already registered"),
      WORDED(cudaErrorHostMemoryNotRegistered, "the memory is not registered"),
      WORDED(cudaErrorLaunchFailure, "unspecified launch failure"),
      WORDED(cudaErrorNotPermitted, "operation not permitted"),
      WORDED(cudaErrorNotSupported, "operation not supported"),
      WORDED(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"),
      WORDED(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture"),
      WORDED(cudaErrorStreamCaptureMerge, "two captures would merge"),
      WORDED(cudaErrorStreamCaptureUnmatched, "the capture began on another stream"),
      WORDED(cudaErrorStreamCaptureUnjoined, "the capture has unjoined work"),
      WORDED(cudaErrorStreamCaptureIsolation, "a dependency would cross the capture's boundary"),
      WORDED(cudaErrorStreamCaptureImplicit, "the legacy stream would depend on a capture"),
      WORDED(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
      WORDED(cudaErrorStreamCaptureWrongThread, "the capture began on another thread"),
      WORDED(cudaErrorUnknown, "unknown error"),
  };
#undef WORDED
  for (const Wording& wording : kWordings) {
    if (wording.error == error) return wording;
  }
  return {error, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

cudaError_t report(cudaError_t error) {
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

}  // namespace stand_in::runtime

using namespace stand_in::runtime;

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

const char* cudaGetErrorName(cudaError_t error) {
  return wording_of(error).name;
}

const char* cudaGetErrorString(cudaError_t error) {
  return wording_of(error).text;
}
