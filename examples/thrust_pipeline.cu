// Squares, filters and sums with Thrust. The vectors and the algorithms' temporaries all come from
// the cache, so no round after the first calls cudaMalloc or cudaFree.
#include <tallyalloc/thrust.h>
#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/tabulate.h>

#include "check.h"

using Vector = thrust::device_vector<long, tally::ThrustAllocator<long>>;

struct Square {
  __host__ __device__ long operator()(long x) const { return x * x; }
};

struct EndsInSix {
  __host__ __device__ bool operator()(long x) const { return x % 10 == 6; }
};

long on_device(long count, cudaStream_t stream) {
  tally::ThrustAllocator<> temporaries;
  const auto policy = thrust::cuda::par(temporaries).on(stream);
  Vector squares(count);
  Vector kept(count);
  thrust::tabulate(policy, squares.begin(), squares.end(), Square{});
  const auto end =
      thrust::copy_if(policy, squares.begin(), squares.end(), kept.begin(), EndsInSix{});
  return thrust::reduce(policy, kept.begin(), end, 0L);
}

long on_host(long count) {
  long sum = 0;
  for (long x = 0; x < count; ++x) sum += EndsInSix{}(x * x) ? x * x : 0;
  return sum;
}

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  bool right = true;
  for (long count = 1'000'000; count > 1000; count /= 2) {
    right &= on_device(count, stream) == on_host(count);
  }
  check(cudaStreamDestroy(stream));
  return report(right, tally::Allocator::process().figures());
}
