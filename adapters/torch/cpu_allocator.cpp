// Serves PyTorch's CPU tensors. Needs no CUDA header.
#include <c10/core/CPUAllocator.h>

#include "adapters/torch/common.h"

namespace tally::torch {
namespace {

class CpuAllocator final : public c10::Allocator {
 public:
  static inline c10::DeleterFnPtr previous_deleter = nullptr;

  c10::DataPtr allocate(std::size_t size) override {
    void* pointer = nullptr;
    try {
      pointer = pointer_to(bridge->allocate({size, kHost}));
    } catch (const OutOfMemory& error) {
      c10::profiledCPUMemoryReporter().OutOfMemory(size);
      // Libraries that retry with a smaller batch look for the words in brackets.
      TORCH_CHECK_WITH(OutOfMemoryError, false, error.what(),
                       " (DefaultCPUAllocator: can't allocate memory)");
    } catch (const Error& error) {
      throw_for_torch(error);
    }
    c10::profiledCPUMemoryReporter().New(pointer, size);
    return {pointer, pointer, &free, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free; }

  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  // oneDNN frees through whichever allocator is current, also what it got before ours came.
  static void free(void* pointer) {
    if (pointer == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(pointer);
    print_failure([pointer] {
      if (bridge->deallocate_if_ours(address_of(pointer), kHost)) return;
      if (previous_deleter != nullptr) previous_deleter(pointer);
    });
  }
};

}  // namespace

TALLY_ENTRY const char* tally_torch_serve_cpu(Bridge* given) {
  return enter(given, [] {
    static auto* const allocator = new CpuAllocator;
    if (c10::GetCPUAllocator() == allocator) return;
    CpuAllocator::previous_deleter = c10::GetCPUAllocator()->raw_deleter();
    c10::SetCPUAllocator(allocator, 1);
    TORCH_CHECK(c10::GetCPUAllocator() == allocator,
                "another CPU allocator has been installed at a higher priority");
    bridge->set_up().allow_timer(DeviceType::kCpu);
  });
}

}  // namespace tally::torch
