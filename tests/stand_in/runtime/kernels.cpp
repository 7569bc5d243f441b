// Kernel launches, and the hooks that nvcc's generated code calls. A kernel's handle is the address
// of its host stub, so registration has nothing to remember and never starts the driver.
#include <algorithm>
#include <array>

#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;

namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared;
  cudaStream_t stream;
};

// A stack, because the arguments of one <<<...>>> launch may make another.
thread_local std::array<Configuration, 16> configurations;
thread_local std::size_t configured = 0;

constexpr int kThreadsPerBlock = 1024;

bool is_empty(const dim3& shape) {
  return shape.x == 0 || shape.y == 0 || shape.z == 0;
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* func, dim3 grid, dim3 block, void** args, size_t shared,
                             cudaStream_t stream) {
  if (is_empty(grid) || is_empty(block) ||
      std::uint64_t{block.x} * block.y * block.z > kThreadsPerBlock) {
    return report(cudaErrorInvalidConfiguration);
  }
  return with_context([&] {
    return cuLaunchKernel(static_cast<CUfunction>(const_cast<void*>(func)), grid.x, grid.y, grid.z,
                          block.x, block.y, block.z, static_cast<unsigned int>(shared), stream,
                          args, nullptr);
  });
}

cudaError_t cudaLaunchCooperativeKernel(const void* func, dim3 grid, dim3 block, void** args,
                                        size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(func, grid, block, args, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  if (config == nullptr) return report(cudaErrorInvalidValue);
  return cudaLaunchKernel(func, config->gridDim, config->blockDim, args, config->dynamicSmemBytes,
                          config->stream);
}

// CUB picks its launch shapes by these.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void*) {
  if (attr == nullptr) return report(cudaErrorInvalidValue);
  *attr = {};
  attr->maxThreadsPerBlock = kThreadsPerBlock;
  attr->numRegs = 32;
  attr->ptxVersion = attr->binaryVersion = 90;
  attr->maxDynamicSharedSizeBytes = 48 << 10;
  return with_context();
}

// Every attribute only tunes how the kernel's code runs.
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  return with_context();
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int size,
                                                          size_t) {
  if (blocks == nullptr || size <= 0) return report(cudaErrorInvalidValue);
  *blocks = size > kThreadsPerBlock ? 0 : std::min(32, 2048 / size);
  return with_context();
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* func,
                                                                   int block, size_t dynamic,
                                                                   unsigned int) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, func, block, dynamic);
}

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chooses these names
#pragma GCC visibility push(default)
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* module = nullptr;
  return &module;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*,
                            dim3*, int*) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

char __cudaInitModule(void**) {
  return 1;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(stub));
  return cudaSuccess;
}

unsigned int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared,
                                         cudaStream_t stream) {
  if (configured == configurations.size()) return report(cudaErrorNotSupported);
  configurations[configured++] = {grid, block, shared, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  if (configured == 0) return report(cudaErrorMissingConfiguration);
  const Configuration& top = configurations[--configured];
  *grid = top.grid;
  *block = top.block;
  *shared = top.shared;
  *static_cast<cudaStream_t*>(stream) = top.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** args,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)
