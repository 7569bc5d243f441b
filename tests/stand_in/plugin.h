// A user's allocator, in the shape that torch.cuda.memory.CUDAPluggableAllocator loads.
// Invariant: every live allocation retains its device's primary context.
// Lock: none; any thread may call these, and finds its context and capture mode unchanged.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// Null when the device is out of memory.
void* plugin_malloc(std::size_t size, int device, CUstream stream);
void plugin_free(void* pointer, std::size_t size, int device, CUstream stream);

std::uint64_t plugin_live_bytes();
// All that ever succeeded, freed or not.
std::uint64_t plugin_allocations();
}
#pragma GCC visibility pop
