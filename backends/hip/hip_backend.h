// AMD GPUs, through the HIP runtime.
#pragma once

#include <memory>

#include "backends/backend.h"
#include "backends/executor.h"
#include "backends/gpu/versions.h"
#include "backends/probe.h"

namespace tally {

/// Opens and starts the runtime. Throws Errc::kNoDevice, with the reason, where there is none.
std::unique_ptr<Backend> make_hip_backend();
std::unique_ptr<Executor> make_hip_executor();
std::unique_ptr<Probe> make_hip_probe();

/// Unlike CUDA, HIP starts when it is asked.
VendorVersions hip_versions();

}  // namespace tally
