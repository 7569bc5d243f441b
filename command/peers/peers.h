// The allocators that tallyalloc is compared with. Each takes its keys from `settings`.
#pragma once

#include <string>

#include "command/peers/peer_settings.h"
#include "command/replay/replay_allocator.h"

namespace tally {

/// A model of PyTorch's caching allocator. The keys are those of PYTORCH_CUDA_ALLOC_CONF.
AllocatorFactory torch_model(PeerSettings& settings, bool expandable);

/// A library with PyTorch's two pluggable functions. The factory loads it. Its state
/// cannot be reset, so each replay needs a process of its own.
AllocatorFactory plugin(const std::string& path, PeerSettings& settings);

// These two are in a build only if their headers were found.

/// CUB's CachingDeviceAllocator itself.
AllocatorFactory cub_allocator(PeerSettings& settings);
/// The driver's stream-ordered allocator, on the `cuda` back end only.
AllocatorFactory malloc_async(PeerSettings& settings);

}  // namespace tally
