// NVIDIA GPUs, through the driver API and each device's primary context.
#pragma once

#include <memory>
#include <string>

#include "backends/backend.h"
#include "backends/executor.h"

namespace tally {

/// Opens and starts the driver. Throws Errc::kNoDevice, with the reason, where there is none.
std::unique_ptr<Backend> make_cuda_backend();
std::unique_ptr<Executor> make_cuda_executor();

/// CUDA versions such as "13.0". Empty for a back end that was not built or a driver that is
/// absent.
struct CudaVersions {
  std::string built;
  std::string running;
};
CudaVersions cuda_versions();

}  // namespace tally
