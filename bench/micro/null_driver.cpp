// A CUDA driver and runtime in one library, in which every call succeeds at once. Its two devices
// have addresses and no memory, and never run out. It has only what the allocators ask for.
#include "bench/micro/null_driver.h"

#include <chrono>
#include <cstring>
#include <thread>

#pragma GCC visibility push(default)
#include <cuda.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

namespace {

constexpr std::size_t kDeviceMemory = std::size_t{256} << 30;
constexpr std::size_t kGranule = std::size_t{2} << 20;

tally::micro::NullDriver driver;
std::atomic<std::uint64_t> next_address = std::uint64_t{1} << 47;
std::atomic<std::uintptr_t> next_handle = 0x100;

struct ThreadState {
  int device = 0;
  int pushed = -1;
};
[[gnu::tls_model("initial-exec")]] thread_local ThreadState this_thread;

std::uint64_t take_addresses(std::size_t size) {
  return next_address.fetch_add((size + kGranule - 1) / kGranule * kGranule);
}

template <typename Handle>
Handle new_handle() {
  // Two threads may get the same one, which is cheaper than an atomic step and harms nothing here.
  const std::uintptr_t handle = next_handle.load(std::memory_order_relaxed);
  next_handle.store(handle + 0x10, std::memory_order_relaxed);
  return reinterpret_cast<Handle>(handle);
}

int context_device() {
  return this_thread.pushed >= 0 ? this_thread.pushed : this_thread.device;
}

CUcontext context_of(int device) {
  return reinterpret_cast<CUcontext>(static_cast<std::uintptr_t>(device) + 1);
}

CUresult stall() {
  if (!driver.stall) return CUDA_SUCCESS;
  ++driver.stalled_calls;
  while (driver.stall) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  --driver.stalled_calls;
  return CUDA_SUCCESS;
}

CUresult progress() {
  return driver.stall ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

struct Success {
  operator CUresult() const { return CUDA_SUCCESS; }
  operator cudaError_t() const { return cudaSuccess; }
};

template <typename Result, typename Value>
Success answer(Result* result, Value value) {
  *result = value;
  return {};
}

}  // namespace

tally::micro::NullDriver& tally::micro::null_driver() {
  return driver;
}

// clang-format off
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned) { return Success(); }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 2); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return answer(size, kDeviceMemory); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return answer(value, 1); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* it, CUdevice at) { return answer(it, context_of(at)); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return Success(); }
CUresult cuCtxGetCurrent(CUcontext* it) { return answer(it, context_of(context_device())); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, context_device()); }
CUresult cuCtxPushCurrent(CUcontext it) { return answer(&this_thread.pushed, it != context_of(0)); }
CUresult cuCtxPopCurrent(CUcontext*) { return answer(&this_thread.pushed, -1); }
CUresult cuCtxSynchronize() { return Success(); }
CUresult cuMemAlloc(CUdeviceptr* base, size_t size) { return answer(base, take_addresses(size)); }
CUresult cuMemFree(CUdeviceptr) { return Success(); }
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return answer(size, kGranule);
}
CUresult cuMemAddressReserve(CUdeviceptr* base, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return answer(base, take_addresses(size));
}
CUresult cuMemAddressFree(CUdeviceptr, size_t) { return Success(); }
CUresult cuMemCreate(CUmemGenericAllocationHandle* page, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  return answer(page, new_handle<std::uintptr_t>());
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return Success(); }
CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  ++driver.pages_mapped;
  return stall();
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return Success(); }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return Success(); }
CUresult cuStreamQuery(CUstream) { return progress(); }
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return answer(id, reinterpret_cast<std::uintptr_t>(stream));
}
CUresult cuStreamGetCtx(CUstream, CUcontext* it) { return cuCtxGetCurrent(it); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return Success(); }
CUresult cuEventCreate(CUevent* event, unsigned) { return answer(event, new_handle<CUevent>()); }
CUresult cuEventDestroy(CUevent) { return Success(); }
CUresult cuEventRecord(CUevent, CUstream) { return Success(); }
CUresult cuEventQuery(CUevent) { return progress(); }
CUresult cuEventSynchronize(CUevent) { return stall(); }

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
