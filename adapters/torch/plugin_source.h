// The allocator that a user has put behind a torch.cuda.MemPool.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <memory>
#include <utility>

#include "adapters/torch/cuda_common.h"

extern "C" __attribute__((weak, visibility("default"))) int Py_IsInitialized();

namespace tally::torch {

class PluginSource final : public SegmentSource {
 public:
  explicit PluginSource(std::shared_ptr<native::CUDAAllocator> plugin)
      : plugin_(std::move(plugin)) {}

  Address allocate(Bytes size) override {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void* const base = plugin_->raw_alloc(size);
    if (base == nullptr) static_cast<void>(cudaGetLastError());
    return address_of(base);
  }

  // Plug-ins call into Python, and the last tensors of a pool may be freed as that shuts down.
  void free(Address base, Bytes /*size*/) override {
    if (Py_IsInitialized == nullptr || Py_IsInitialized() != 0)
      plugin_->raw_delete(pointer_to(base));
  }

 private:
  const std::shared_ptr<native::CUDAAllocator> plugin_;
};

inline std::shared_ptr<SegmentSource> source_of(std::shared_ptr<native::CUDAAllocator> plugin) {
  return plugin != nullptr ? std::make_shared<PluginSource>(std::move(plugin)) : nullptr;
}

}  // namespace tally::torch
