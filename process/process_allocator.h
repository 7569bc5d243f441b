// The allocator that everything in one process shares.
#pragma once

#include <atomic>

#include "allocator/allocator.h"
#include "allocator/named_pools.h"

namespace tally {

// What the inline functions below need. They are on the path of every hit.
Allocator* start_process_allocator();
DeviceType decide_gpu_type();
inline constexpr DeviceType kGpuUndecided = DeviceType::kCpu;
inline std::atomic<DeviceType> decided_gpu_type = kGpuUndecided;

/// Made at the first call, from TALLYALLOC_CONF, and never destroyed: frees arrive during exit.
inline Allocator& process_allocator() {
  static Allocator* const instance = start_process_allocator();
  return *instance;
}

inline NamedPools& process_named_pools() {
  static auto* const instance = new NamedPools(process_allocator());
  return *instance;
}

/// The GPU that a bare index means: CUDA's or HIP's, the same for the life of the process. The
/// first call starts a driver to find out, and throws if there is no GPU.
inline Device process_gpu(int index) {
  const DeviceType type = decided_gpu_type.load(std::memory_order_relaxed);
  return {type != kGpuUndecided ? type : decide_gpu_type(), index};
}

/// Nothing until then.
inline std::optional<DeviceType> process_gpu_type() {
  const DeviceType type = decided_gpu_type.load(std::memory_order_relaxed);
  return type != kGpuUndecided ? std::optional(type) : std::nullopt;
}

/// What has to be looked at before a graph is captured on `device`.
void prepare_for_capture(Allocator& allocator, Device device);

/// From now on, whoever enables peer access tells the allocator.
void promise_peer_reports();

/// PyTorch's tensors are served from now on, so its streams count. Gives them, or null if the
/// process has no PyTorch.
StreamDirectory* serve_torch_streams();

/// What any other allocator in the process is made from. Nobody promises to tell it of peer access.
Hosting hosting_of_own_allocator();

}  // namespace tally
