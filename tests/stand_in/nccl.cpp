// As much of libnccl.so.2 as H22 in docs/testing.md needs. STAND_IN_NCCL_VERSION is its version.
#include <cstdlib>
#include <string>

#include "tests/stand_in/control.h"

namespace {

int version() {
  const char* const text = std::getenv("STAND_IN_NCCL_VERSION");
  return text != nullptr ? std::stoi(text) : 2'27'05;
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int ncclGetVersion(int* result) {  // NOLINT(readability-identifier-naming): NCCL's name
  *result = version();
  return 0;
}

/// Whether a captured collective on this buffer would reach the right memory. From 2.11 to 2.28.2,
/// graph registration gives the peers only the allocation under the buffer's first byte.
extern "C" bool stand_in_nccl_capture_is_sound(CUdeviceptr buffer, std::size_t size) {
  const char* const setting = std::getenv("NCCL_GRAPH_REGISTER");
  const bool registers = setting == nullptr || std::strtoll(setting, nullptr, 0) != 0;
  const auto allocation_at = [](CUdeviceptr address) {
    return stand_in::physical(address).value_or(stand_in::Physical{}).allocation;
  };
  return !registers || version() < 2'11'00 || version() >= 2'28'03 ||
         allocation_at(buffer) == allocation_at(buffer + size - 1);
}

#pragma GCC visibility pop
