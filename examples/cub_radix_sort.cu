// Sorts arrays of changing size with CUB, on two streams that share one cache.
#include <tallyalloc/cub.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <random>
#include <vector>

#include "check.h"

// This was a cub::CachingDeviceAllocator.
tally::CachingDeviceAllocator cache;

void sort(std::vector<unsigned>& keys, cudaStream_t stream) {
  const size_t bytes = keys.size() * sizeof(unsigned);
  unsigned* in = nullptr;
  unsigned* out = nullptr;
  check(cache.DeviceAllocate(reinterpret_cast<void**>(&in), bytes, stream));
  check(cache.DeviceAllocate(reinterpret_cast<void**>(&out), bytes, stream));
  check(cudaMemcpyAsync(in, keys.data(), bytes, cudaMemcpyHostToDevice, stream));

  check(tally::with_temporary_storage(cache, stream, [&](void* storage, size_t& size) {
    const int count = static_cast<int>(keys.size());
    return cub::DeviceRadixSort::SortKeys(storage, size, in, out, count, 0, 32, stream);
  }));

  // A free does not wait: the block is reused only behind the work that is queued.
  check(cache.DeviceFree(in));
  check(cudaMemcpyAsync(keys.data(), out, bytes, cudaMemcpyDeviceToHost, stream));
  check(cache.DeviceFree(out));
}

int main() {
  check(cache.SetMaxCachedBytes(256 << 20));
  cudaStream_t streams[2];
  for (cudaStream_t& it : streams) check(cudaStreamCreateWithFlags(&it, cudaStreamNonBlocking));

  std::mt19937 random(1);
  std::vector<std::vector<unsigned>> arrays(8);
  for (auto& keys : arrays) {
    keys.resize(1 + random() % 300'000);
    std::generate(keys.begin(), keys.end(), std::ref(random));
  }
  auto expected = arrays;
  for (auto& keys : expected) std::sort(keys.begin(), keys.end());

  for (size_t i = 0; i < arrays.size(); ++i) sort(arrays[i], streams[i % 2]);
  check(cudaDeviceSynchronize());
  for (cudaStream_t it : streams) check(cudaStreamDestroy(it));
  return report(arrays == expected, cache.allocator().figures());
}
