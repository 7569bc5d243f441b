// RMM's pool_memory_resource, compiled from its own headers, as a plugin for `tallyalloc compare`
// and for the speed benchmarks. It finds the CUDA runtime's functions in the program that loads it.
#include <array>
#include <cstddef>
#include <rmm/logger_impl/logger_impl.hpp>
#include <rmm/mr/device/cuda_memory_resource.hpp>
#include <rmm/mr/device/pool_memory_resource.hpp>

namespace {

using Pool = rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource>;

// A pool that starts with most of the device, as RMM advises, would say nothing about
// fragmentation. So it starts empty. Unless it has a maximum it doubles as it grows.
Pool& pool_of(int device) {
  static auto* const upstream = [] {
    rmm::default_logger().set_level(rmm::level_enum::off);  // it would write a file at each failure
    return new rmm::mr::cuda_memory_resource;
  }();
  static std::array<Pool*, 64> pools{};
  Pool*& pool = pools.at(static_cast<std::size_t>(device));
  if (pool == nullptr) pool = new Pool(upstream, 0);
  return *pool;
}

}  // namespace

// RMM's messages use these two, which no replay provides.
const char* cudaGetErrorName(cudaError_t /*error*/) {
  return "cudaError";
}
const char* cudaGetErrorString(cudaError_t /*error*/) {
  return "a CUDA call failed";
}

#pragma GCC visibility push(default)
extern "C" {

void* rmm_pool_malloc(std::size_t size, int device, cudaStream_t stream) {
  return pool_of(device).allocate(size, stream);
}

void rmm_pool_free(void* block, std::size_t size, int device, cudaStream_t stream) {
  pool_of(device).deallocate(block, size, stream);
}

}  // extern "C"
#pragma GCC visibility pop
