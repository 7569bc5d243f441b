// Device and pinned memory: getting it, sharing it, copying and filling it.
#include <bit>
#include <iterator>

#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;
using namespace stand_in::runtime_support;

namespace {

CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// For the calls whose result is a device address.
template <class Call>
cudaError_t obtain(void** pointer, const Call& call) {
  if (pointer == nullptr) return report(cudaErrorInvalidValue);
  CUdeviceptr address = 0;
  const cudaError_t error = with_context([&] { return call(address); });
  *pointer = reinterpret_cast<void*>(address);
  return error;
}

template <class Call>
cudaError_t give_up(const void* pointer, const Call& call) {
  return with_context([&] { return wait_for_owner(pointer); }, call);
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return with_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaMalloc(void** ptr, size_t size) {
  return obtain(ptr, [&](CUdeviceptr& address) {
    return size == 0 ? CUDA_SUCCESS : cuMemAlloc(&address, size);
  });
}

cudaError_t cudaFree(void* ptr) {
  return give_up(ptr, [&] { return cuMemFree(address_of(ptr)); });
}

cudaError_t cudaHostAlloc(void** host, size_t size, unsigned int flags) {
  if (host == nullptr) return report(cudaErrorInvalidValue);
  *host = nullptr;
  return with_context([&] { return size == 0 ? CUDA_SUCCESS : cuMemHostAlloc(host, size, flags); });
}

cudaError_t cudaMallocHost(void** ptr, size_t size) {
  return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void* ptr) {
  return give_up(ptr, [&] { return cuMemFreeHost(ptr); });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned int flags) {
  return with_context([&] { return cuMemHostRegister(ptr, size, flags); });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return give_up(ptr, [&] { return cuMemHostUnregister(ptr); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  if (attributes == nullptr) return report(cudaErrorInvalidValue);
  *attributes = {};
  unsigned int type = 0;
  CUdeviceptr address = 0;
  CUpointer_attribute names[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* values[] = {&type, &attributes->device, &address,
                    static_cast<void*>(&attributes->hostPointer)};
  const cudaError_t error = with_context(
      [&] { return cuPointerGetAttributes(std::size(names), names, values, address_of(ptr)); });
  attributes->type = static_cast<cudaMemoryType>(type);
  attributes->devicePointer = reinterpret_cast<void*>(address);
  return error;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* ptr) {
  return with_context([&] {
    return cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), address_of(ptr));
  });
}

cudaError_t cudaIpcOpenMemHandle(void** ptr, cudaIpcMemHandle_t handle, unsigned int flags) {
  return obtain(ptr, [&](CUdeviceptr& address) {
    return cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle), flags);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* ptr) {
  return give_up(ptr, [&] { return cuIpcCloseMemHandle(address_of(ptr)); });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind > cudaMemcpyDefault) return report(cudaErrorInvalidMemcpyDirection);
  return with_context([&] {
    switch (kind) {
      case cudaMemcpyHostToDevice:
        return cuMemcpyHtoDAsync(address_of(dst), src, count, stream);
      case cudaMemcpyDeviceToHost:
        return cuMemcpyDtoHAsync(dst, address_of(src), count, stream);
      case cudaMemcpyDeviceToDevice:
        return cuMemcpyDtoDAsync(address_of(dst), address_of(src), count, stream);
      default:
        return cuMemcpyAsync(address_of(dst), address_of(src), count, stream);
    }
  });
}

// Despite its name, it does not wait for a copy within device memory.
cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  if (error != cudaSuccess || kind == cudaMemcpyDeviceToDevice) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (width > dpitch || width > spitch) return report(cudaErrorInvalidPitchValue);
  cudaError_t error = cudaSuccess;
  for (std::size_t row = 0; row < height && error == cudaSuccess; ++row) {
    error = cudaMemcpyAsync(static_cast<char*>(dst) + row * dpitch,
                            static_cast<const char*>(src) + row * spitch, width, kind, stream);
  }
  return error;
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice,
                                size_t count, cudaStream_t stream) {
  CUcontext to = nullptr;
  CUcontext from = nullptr;
  return with_context(
      [&] { return primary_context(dstDevice, to); },
      [&] { return primary_context(srcDevice, from); },
      [&] { return cuMemcpyPeerAsync(address_of(dst), to, address_of(src), from, count, stream); });
}

cudaError_t cudaMemsetAsync(void* ptr, int value, size_t count, cudaStream_t stream) {
  return with_context([&] {
    return cuMemsetD8Async(address_of(ptr), static_cast<unsigned char>(value), count, stream);
  });
}

// Like a copy, it does not wait when the memory is the device's.
cudaError_t cudaMemset(void* ptr, int value, size_t count) {
  cudaPointerAttributes attributes{};
  cudaError_t error = cudaPointerGetAttributes(&attributes, ptr);
  if (error == cudaSuccess) error = cudaMemsetAsync(ptr, value, count, nullptr);
  if (error != cudaSuccess || attributes.type != cudaMemoryTypeHost) return error;
  return cudaStreamSynchronize(nullptr);
}
