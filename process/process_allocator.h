// The allocator that everything in one process shares.
#pragma once

#include "allocator/allocator.h"
#include "allocator/named_pools.h"

namespace tally {

/// Made at the first call, from TALLYALLOC_CONF, and never destroyed: frees arrive during exit.
Allocator& process_allocator();
NamedPools& process_named_pools();

/// The GPU that a bare index means: CUDA's or HIP's, the same for the life of the process. The
/// first call starts a driver to find out, and throws if there is no GPU.
Device process_gpu(int index);
/// Nothing until then.
std::optional<DeviceType> process_gpu_type();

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
