// Installs the adapter in a program with no Python: the counterpart of tallyalloc.install().
#include <dlfcn.h>
#include <tallyalloc/torch.h>

#include "adapters/torch/common.h"

namespace tally {
namespace {

void serve(const char* (*entry_point)(Bridge*), Bridge& bridge) {
  if (const char* const failure = entry_point(&bridge)) {
    throw v1::Failure(TALLY_INVALID_ARGUMENT, failure);
  }
}

}  // namespace

void v1::install_in_torch(const TorchOptions& options) {
  v1::detail::check(tally_configure(options.settings.c_str()));
  Bridge* const bridge = tally_private_bridge(TALLY_STAMP);
  if (bridge == nullptr) {
    throw v1::Failure(TALLY_INVALID_ARGUMENT,
                      "this program's tally::torch was built with tallyalloc " TALLY_STAMP
                      ", but it has loaded another build of the library. Build it again");
  }
  bool has_gpu = false;
#ifdef TALLY_TORCH_HAS_CUDA
  static bool pinned = false;
  serve(torch::tally_torch_serve_cuda, *bridge);
  if (options.pinned) serve(torch::tally_torch_serve_pinned, *bridge);
  pinned |= options.pinned;
  bridge->set_up().review_torch_settings({}, pinned);
  has_gpu = dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
#endif
  if (options.cpu.value_or(!has_gpu)) serve(torch::tally_torch_serve_cpu, *bridge);
}

}  // namespace tally
