// The processes on a GPU, from NVIDIA's management library. That is opened at its first use, needs
// no context, and may be missing. Thread-safe.
#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>

#include "backends/backend.h"

namespace tally::cuda {

/// In a container NVML may give the host's process ids. This process is then found as the one whose
/// memory changes while it has taken some.
class UserFinder {
 public:
  /// Takes some memory, calls its argument, gives the memory back, and says how much it was.
  using Trial = absl::FunctionRef<Bytes(absl::FunctionRef<void()> meanwhile)>;

  /// See Backend::users().
  std::optional<DeviceUsers> find(const std::string& uuid, Bytes held, Trial trial);

 private:
  std::atomic<std::uint64_t> own_pid_ = 0;  // as NVML has it, once a trial has shown that
};

}  // namespace tally::cuda
