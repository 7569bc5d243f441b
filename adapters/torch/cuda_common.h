// PyTorch's CUDA types, and ours that stand for them. For torch built for ROCm, the package first
// renames CUDA's headers and calls in these files, with the table that torch itself was built with.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "adapters/torch/common.h"

namespace tally::torch {

namespace native = c10::cuda::CUDACachingAllocator;
using c10::CachingAllocator::Stat;
using c10::cuda::CUDAStream;
using Unit = BlockCounts::Unit;
using Context = std::shared_ptr<c10::GatheredContext>;

#ifdef USE_ROCM
inline constexpr DeviceType kGpuType = DeviceType::kHip;
#else
inline constexpr DeviceType kGpuType = DeviceType::kCuda;
#endif

inline Device gpu(int index) {
  return {kGpuType, index};
}

inline c10::DeviceIndex torch_index(Device device) {
  return static_cast<c10::DeviceIndex>(device.is_gpu() ? device.index : -1);
}

inline Stream stream_of(cudaStream_t stream) {
  return Stream{reinterpret_cast<std::uintptr_t>(stream)};
}

inline cudaStream_t cuda_stream(Stream stream) {
  return reinterpret_cast<cudaStream_t>(stream);
}

/// The streams of PyTorch's pools, which it never destroys, have odd ids. An external stream's id
/// is its handle.
inline Lifetime lifetime_of(CUDAStream stream) {
  return stream.id() % 2 != 0 ? Lifetime::kDurable : Lifetime::kUnknown;
}

inline bool record_use(const void* pointer, CUDAStream stream) {
  return bridge->record_stream(address_of(pointer), stream_of(stream.stream()),
                               stream.device_index(), lifetime_of(stream));
}

}  // namespace tally::torch
