#include "adapters/torch/cuda_blocks.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <utility>

#include "adapters/torch/figures.h"

namespace tally::torch {
namespace {

void tell_profiler(const Placement& it, bool allocated) {
  const auto size = static_cast<std::int64_t>(it.block.size);
  c10::reportMemoryUsageToProfiler(pointer_to(it.block.address), allocated ? size : -size,
                                   allocated ? it.allocated : it.allocated - it.block.size,
                                   it.reserved, {c10::kCUDA, torch_index(it.device)});
}

void tell_sanitizer(void* pointer, bool allocated) {
  const c10::impl::PyInterpreter* const trace = c10::impl::GPUTrace::get_trace();
  if (trace == nullptr || pointer == nullptr) return;
  if (allocated) {
    (*trace)->trace_gpu_memory_allocation(c10::kCUDA, address_of(pointer));
  } else {
    (*trace)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(pointer));
  }
}

bool rejects([[maybe_unused]] const Shortage& shortage) {
#if TALLY_TORCH >= 212
  return native::CUDAAllocatorConfig::throw_on_cudamalloc_oom() &&
         shortage.request >
             excess(shortage.limit, shortage.live + shortage.pending + shortage.cached);
#else
  return false;
#endif
}

}  // namespace

CudaBlocks& CudaBlocks::instance() {
  static auto* const blocks = new CudaBlocks;
  return *blocks;
}

void* CudaBlocks::allocate(std::size_t size, c10::DeviceIndex device, cudaStream_t stream,
                           Lifetime lifetime, const void* address) {
  if (size == 0) return nullptr;
  const History::Scope scope(history, RecordContext::STATE);
  Address block = 0;
  try {
    block = bridge->allocate({.size = size,
                              .device = gpu(device),
                              .stream = stream_of(stream),
                              .lifetime = lifetime,
                              .address = address_of(address),
                              .on_miss = on_miss});
  } catch (const OutOfMemory& error) {
    report_shortage(error.shortage(), stream);
    throw_for_torch(error);
  } catch (const Error& error) {
    throw_for_torch(error);
  }
  if (c10::memoryProfilingEnabled())
    tell_profiler(*bridge->figures().locate(block, gpu(device)), true);
  tell_sanitizer(pointer_to(block), true);
  return pointer_to(block);
}

bool CudaBlocks::free(void* pointer) const {
  if (pointer == nullptr) return true;
  tell_sanitizer(pointer, false);
  const Device hint = gpu(-1);
  if (c10::memoryProfilingEnabled()) {
    if (const auto found = bridge->figures().locate(address_of(pointer), hint))
      tell_profiler(*found, false);
  }
  const History::Scope scope(history, RecordContext::ALL);
  return bridge->deallocate_if_ours(address_of(pointer), hint);
}

void CudaBlocks::delete_block(void* pointer) {
  print_failure([pointer] {
    TORCH_CHECK(instance().free(pointer) || instance().free_uncached(pointer),
                "invalid device pointer: ", pointer);
  });
}

void* CudaBlocks::allocate_uncached(std::size_t size) {
  if (size == 0) return nullptr;
  void* pointer = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&pointer, size));
  tell_sanitizer(pointer, true);
  const MutexLock lock(mutex_);
  uncached_.insert(pointer);
  return pointer;
}

bool CudaBlocks::free_uncached(void* pointer) {
  {
    const MutexLock lock(mutex_);
    if (uncached_.erase(pointer) == 0) return false;
  }
  C10_CUDA_CHECK(cudaFree(pointer));
  return true;
}

void CudaBlocks::delete_uncached(void* pointer) {
  print_failure([pointer] {
    tell_sanitizer(pointer, false);
    instance().free_uncached(pointer);
  });
}

void CudaBlocks::on_miss() {
  // Programs count on a first allocation to make the device's context current, as cudaMalloc does.
  // Setting the device would put its primary context in the place of a green one.
  const c10::DeviceIndex device = c10::cuda::current_device();
  if (!bridge->in_green_context(gpu(device))) C10_CUDA_CHECK(c10::cuda::SetDevice(device, true));
  review_settings();
  // Among these is the one that frees the blocks that other processes have finished with.
  auto* const callbacks = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string& name : callbacks->Keys()) callbacks->Create(name)->Execute();
}

void CudaBlocks::review_settings() {
  bridge->set_up().review_torch_settings(torch_settings().last_allocator_settings,
                                         instance().pinned_is_served);
}

void CudaBlocks::add_oom_observer(native::OutOfMemoryObserver observer) {
  const MutexLock lock(mutex_);
  oom_observers_.push_back(std::move(observer));
}

void CudaBlocks::add_rejection_observer(native::OutOfMemoryObserver observer) {
  const MutexLock lock(mutex_);
  rejection_observers_.push_back(std::move(observer));
}

void CudaBlocks::report_shortage(const Shortage& shortage, cudaStream_t stream) {
  const c10::DeviceIndex device = torch_index(shortage.device);
  const Bytes free = shortage.device_free.value_or(0);
  const Bytes reserved = shortage.live + shortage.pending + shortage.cached;
  history.note(TraceEntry::OOM, {.device = shortage.device,
                                 .address = free,
                                 .requested = shortage.request,
                                 .stream = reinterpret_cast<std::uintptr_t>(stream)});
  c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(shortage.request), shortage.live,
                                   reserved, {c10::kCUDA, device});
  const auto [oom_observers, rejection_observers] = [this] {
    const MutexLock lock(mutex_);
    return std::pair(oom_observers_, rejection_observers_);
  }();
  if (rejects(shortage)) {
    ++rejections(device);
    for (const auto& observer : rejection_observers) {
      observer(device, shortage.request, reserved, shortage.device_total);
    }
  }
  for (const auto& observer : oom_observers) {
    observer(device, shortage.request, std::min(shortage.limit, shortage.device_total), free);
  }
}

}  // namespace tally::torch
