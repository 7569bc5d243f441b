// NVIDIA GPUs, through the driver API and each device's primary context.
#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/executor.h"
#include "backends/gpu/versions.h"
#include "backends/probe.h"

namespace tally {

/// Opens and starts the driver. Throws Errc::kNoDevice, with the reason, where there is none.
std::unique_ptr<Backend> make_cuda_backend();
std::unique_ptr<Executor> make_cuda_executor();
std::unique_ptr<Probe> make_cuda_probe();

VendorVersions cuda_versions();

}  // namespace tally
