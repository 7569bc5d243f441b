// The functions that ONNX Runtime's CUDA provider takes as its external allocator.
//
// They are given neither a stream nor a device. With such an allocator the provider runs all its
// work on the default stream, so the blocks are ordered on that. Each device has its own pair.
#include <tallyalloc/tallyalloc.h>

#include <utility>

#include "python/native/bindings.h"

namespace tally::python {
namespace {

constexpr int kDevices = 64;

// The provider turns an exception into the failure of its call, with our message.
template <int kDevice>
void* allocate_for_provider(std::size_t size) {
  return tally_malloc(size, kDevice, nullptr);
}

template <int kDevice>
void free_for_provider(void* block) {
  tally_free(block, 0, kDevice, nullptr);
}

template <int... kDevice>
auto provider_functions(std::integer_sequence<int, kDevice...> /*devices*/) {
  return std::vector{std::pair(reinterpret_cast<std::uintptr_t>(&allocate_for_provider<kDevice>),
                               reinterpret_cast<std::uintptr_t>(&free_for_provider<kDevice>))...};
}

}  // namespace

void bind_onnxruntime(nb::module_& module) {
  module.def("provider_functions",
             [] { return provider_functions(std::make_integer_sequence<int, kDevices>()); });
}

}  // namespace tally::python
