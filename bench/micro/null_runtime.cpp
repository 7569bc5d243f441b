// The CUDA runtime over the null driver, for the peers. It is a library of its own, as tallyalloc
// steps aside for a cudaMalloc that it finds anywhere but in libcudart.
#include "bench/micro/null_state.h"

using namespace tally::micro::null;

// clang-format off
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaGetLastError() { return Success(); }
cudaError_t cudaPeekAtLastError() { return Success(); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 2); }
cudaError_t cudaGetDevice(int* device) { return answer(device, this_thread.device); }
cudaError_t cudaSetDevice(int device) { return answer(&this_thread.device, device); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  return answer(&properties->totalGlobalMem, kDeviceMemory);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return answer(least, *most = 0); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = kDeviceMemory); }
cudaError_t cudaMalloc(void** base, size_t size) {
  return answer(base, reinterpret_cast<void*>(take_addresses(size)));
}
cudaError_t cudaFree(void*) { return Success(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new_handle<cudaStream_t>());
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return Success(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new_handle<cudaEvent_t>());
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return Success(); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return Success(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return Success(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return Success(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return Success(); }
const char* cudaGetErrorString(cudaError_t) { return "an error of the null driver"; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// clang-format on
