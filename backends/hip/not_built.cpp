// Takes the HIP back end's place in a build without HIP's headers.
#include "backends/hip/hip_backend.h"

namespace tally {
namespace {

[[noreturn]] void refuse_hip() {
  throw Error(Errc::kNoDevice,
              "this build has no HIP back end; rebuild with ROCM_PATH set to a ROCm installation");
}

}  // namespace

std::unique_ptr<Backend> make_hip_backend() {
  refuse_hip();
}

std::unique_ptr<Executor> make_hip_executor() {
  refuse_hip();
}

std::unique_ptr<Probe> make_hip_probe() {
  refuse_hip();
}

VendorVersions hip_versions() {
  return {};
}

}  // namespace tally
