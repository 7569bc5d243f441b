// As much of libnccl.so.2 as H22 and H30 in docs/testing.md need.
#include <cstdlib>

#include "tests/stand_in/control.h"

#pragma GCC visibility push(default)

/// Whether a captured collective would register this buffer with the peers. Every release
/// since 2.11 does so by default for pages, and for no memory of cudaMalloc's.
extern "C" bool stand_in_nccl_would_register(CUdeviceptr buffer) {
  const char* const setting = std::getenv("NCCL_GRAPH_REGISTER");
  return (setting == nullptr || std::strtoll(setting, nullptr, 0) != 0) &&
         stand_in::is_page(buffer);
}

#pragma GCC visibility pop
