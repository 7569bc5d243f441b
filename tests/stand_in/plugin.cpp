#include "tests/stand_in/plugin.h"

#include <atomic>

namespace {

std::atomic<std::uint64_t> live_bytes = 0;
std::atomic<std::uint64_t> allocations = 0;

// Relaxed, because a pool may grow or shrink while a graph is being captured.
template <class Call>
bool succeeds_relaxed(CUcontext context, const Call& call) {
  if (cuCtxPushCurrent(context) != CUDA_SUCCESS) return false;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cuThreadExchangeStreamCaptureMode(&mode);
  const CUresult result = call();
  cuThreadExchangeStreamCaptureMode(&mode);
  cuCtxPopCurrent(nullptr);
  return result == CUDA_SUCCESS;
}

}  // namespace

void* plugin_malloc(std::size_t size, int device, CUstream) {
  CUcontext context = nullptr;
  if (size == 0 || cuInit(0) != CUDA_SUCCESS ||
      cuDevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  CUdeviceptr address = 0;
  if (!succeeds_relaxed(context, [&] { return cuMemAlloc(&address, size); })) {
    cuDevicePrimaryCtxRelease(device);
    return nullptr;
  }
  live_bytes += size;
  ++allocations;
  return reinterpret_cast<void*>(address);
}

void plugin_free(void* pointer, std::size_t size, int device, CUstream) {
  CUcontext context = nullptr;
  if (pointer == nullptr || cuDevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS) return;
  if (succeeds_relaxed(context,
                       [&] { return cuMemFree(reinterpret_cast<CUdeviceptr>(pointer)); })) {
    live_bytes -= size;
    cuDevicePrimaryCtxRelease(device);
  }
  cuDevicePrimaryCtxRelease(device);
}

std::uint64_t plugin_live_bytes() {
  return live_bytes;
}

std::uint64_t plugin_allocations() {
  return allocations;
}
