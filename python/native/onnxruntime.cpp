// The functions that ONNX Runtime's CUDA provider takes as its external allocator.
//
// They are given neither a stream nor a device. With such an allocator the provider runs all its
// work on the default stream, so the blocks are ordered on that. Each device has its own set.
#include <tallyalloc/instance.h>

#include <array>
#include <atomic>
#include <utility>

#include "python/native/bindings.h"

namespace tally::python {
namespace {

constexpr int kDevices = 64;

std::array<std::atomic<std::int64_t>, kDevices> provider_blocks{};

void trim_for_provider(int device) {
  tally_allocator* allocator = nullptr;
  if (tally_process_allocator(&allocator) == TALLY_OK)
    tally_allocator_trim(allocator, TALLY_CUDA, device);
}

template <int kDevice>
struct Provider {
  // The provider turns an exception into the failure of its call, with our message.
  static void* allocate(std::size_t size) {
    void* const block = tally_malloc(size, kDevice, nullptr);
    if (block != nullptr) ++provider_blocks[kDevice];
    return block;
  }

  // The last block goes with the last session, as ONNX Runtime's own arena would.
  static void free(void* block) {
    tally_free(block, 0, kDevice, nullptr);
    if (block != nullptr && --provider_blocks[kDevice] == 0) empty_cache();
  }

  // The provider calls it for each weight that it frees.
  static void empty_cache() { trim_for_provider(kDevice); }
};

template <int... kDevice>
auto provider_functions(std::integer_sequence<int, kDevice...> /*devices*/) {
  const auto address = [](auto* function) { return reinterpret_cast<std::uintptr_t>(function); };
  return std::vector{std::vector{address(&Provider<kDevice>::allocate),
                                 address(&Provider<kDevice>::free),
                                 address(&Provider<kDevice>::empty_cache)}...};
}

}  // namespace

void bind_onnxruntime(nb::module_& module) {
  module.def("provider_functions",
             [] { return provider_functions(std::make_integer_sequence<int, kDevices>()); });
}

}  // namespace tally::python
