// What the stand-in libcudart needs of the driver beyond its API. Keeping the runtime's contexts
// here leaves it no state to lose at exit or to outlive a reset(), and keeps its housekeeping out
// of the call counts.
// Invariant: the runtime retains each primary context at most once, and never releases it.
// Lock: every function takes the stand-in's one lock.
#pragma once

#include <cuda.h>

#pragma GCC visibility push(default)
namespace stand_in::runtime_support {

// The device of the thread's context, or 0 if it has none. Creates no context.
CUresult thread_device(int& device);
CUresult primary_context(int device, CUcontext& context);
// Makes device 0's context current if the thread has none.
CUresult bind_context();
// Waits for the device that owns the address, if any does. cudaFree and its kin are measured to do
// so, and the runtime's callers count on it. The driver's own callers may not.
CUresult wait_for_owner(const void* pointer);

}  // namespace stand_in::runtime_support
#pragma GCC visibility pop
