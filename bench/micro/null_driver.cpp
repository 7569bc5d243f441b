// A CUDA driver in which every call succeeds at once. Its two devices have addresses and no memory,
// and never run out. It has only what the allocators ask for.
#include "bench/micro/null_driver.h"

#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "bench/micro/null_state.h"

using namespace tally::micro::null;

namespace {

tally::micro::NullDriver driver;
std::array<std::atomic<bool>, 2> in_use;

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
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  if (which == CU_DEVICE_ATTRIBUTE_INTEGRATED) return answer(value, 0);
 return answer(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 1);
}
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return answer(can, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* it, CUdevice device) {
  in_use.at(static_cast<std::size_t>(device)) = true;
  return answer(it, context_of(device));
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return Success(); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  return answer(active, in_use.at(static_cast<std::size_t>(device)).load());
}
CUresult cuCtxGetId(CUcontext it, unsigned long long* id) {
  return answer(id, reinterpret_cast<std::uintptr_t>(it));
}
CUresult cuCtxGetCurrent(CUcontext* it) { return answer(it, context_of(context_device())); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, context_device()); }
CUresult cuCtxPushCurrent(CUcontext it) { return answer(&this_thread.pushed, it != context_of(0)); }
CUresult cuCtxPopCurrent(CUcontext*) { return answer(&this_thread.pushed, -1); }
CUresult cuCtxSynchronize() { return Success(); }
CUresult cuMemAlloc(CUdeviceptr* base, size_t size) { return answer(base, take_addresses(size)); }
CUresult cuMemFree(CUdeviceptr) { return stall(); }
CUresult cuMemHostAlloc(void** base, size_t size, unsigned) {
  return answer(base, reinterpret_cast<void*>(take_addresses(size)));
}
CUresult cuMemFreeHost(void*) { return Success(); }
CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream) { return Success(); }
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
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// clang-format on
