// Takes the CUDA back end's place in a build without cuda.h.
#include "backends/cuda/cuda_backend.h"

namespace tally {
namespace {

[[noreturn]] void refuse() {
  throw Error(Errc::kNoDevice,
              "this build has no CUDA back end; rebuild with CUDA_HOME set to a CUDA toolkit");
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend() {
  refuse();
}

std::unique_ptr<Executor> make_cuda_executor() {
  refuse();
}

std::unique_ptr<Probe> make_cuda_probe() {
  refuse();
}

VendorVersions cuda_versions() {
  return {};
}

}  // namespace tally
