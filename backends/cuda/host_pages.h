// Pages in host memory that a GPU can reach: how to ask for one, and the trial that they must pass.
#pragma once

#include <string>

#include "backends/backend.h"
#include "backends/cuda/driver.h"

namespace tally::cuda {

/// On the NUMA node that is nearest to the device, or on any other if that one is full.
PageHandle create_page_on_host(Driver& driver, int device, Bytes size);

/// Has kernels write to a host page of `size` bytes and read it back. Gives what is wrong, or
/// nothing. A container can block such pages though the device supports them, and some GPUs may not
/// reach them.
std::string find_host_page_fault(const DevicePass& pass, Backend& backend, Driver& driver,
                                 int device, Bytes size);

}  // namespace tally::cuda
