// A file as `nvcc --default-stream per-thread` compiles it, in a program whose others are not.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1
#include <tallyalloc/cub.h>

namespace runtime_test {

void* allocate_in_per_thread_file(tally::CachingDeviceAllocator& cache) {
  void* block = nullptr;
  cache.DeviceAllocate(&block, std::size_t{8} << 20);
  return block;
}

}  // namespace runtime_test
