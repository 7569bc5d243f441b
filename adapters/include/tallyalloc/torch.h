// Makes tallyalloc the allocator of LibTorch, in a program with no Python. C++17. It takes the
// CMake target tally::torch. See docs/runtimes.md.
#pragma once

#include <tallyalloc/allocator.h>

#include <optional>
#include <string>

namespace tally {
inline namespace v1 {

struct TorchOptions {
  /// On top of TALLYALLOC_CONF.
  std::string settings;
  /// Serve CPU tensors too. By default that is done where there is no CUDA.
  std::optional<bool> cpu;
  /// Serve pinned tensors too.
  bool pinned = false;
};

/// Call it before anything uses CUDA, and while no other thread uses LibTorch. It makes no CUDA
/// call. A later call applies its settings and adds what it asks for. Throws Failure.
void install_in_torch(const TorchOptions& options = {});

}  // namespace v1
}  // namespace tally
