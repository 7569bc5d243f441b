#include "adapters/process_allocator.h"

#include <cstdlib>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"

namespace tally {
namespace {

std::shared_ptr<Backend> make_backend(DeviceType type) {
  if (type == DeviceType::kCuda) return make_cuda_backend();
  return type == DeviceType::kCpu ? make_cpu_backend() : nullptr;
}

// PyTorch enables peer access without telling a pluggable allocator.
Route c_route() {
  return {.reports_peer_access = false, .exporter = find_exporter()};
}

Allocator* start() {
  auto* const allocator = new Allocator(make_backend, Settings{}.with_environment(), c_route);
  std::atexit([] { attempt([] { process_allocator().finish(); }); });
  return allocator;
}

}  // namespace

Allocator& process_allocator() {
  static Allocator* const instance = start();
  return *instance;
}

}  // namespace tally
