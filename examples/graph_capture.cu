// Captures work that allocates and frees into a graph, and launches it with new input. Copies stand
// for the kernels.
#include <tallyalloc/buffer.h>
#include <tallyalloc/capture.h>
#include <tallyalloc/cccl.h>
#include <tallyalloc/pmr.h>

#include <algorithm>
#include <vector>

#include "check.h"

constexpr size_t kSize = 4 << 20;
constexpr tally::Location kGpu = tally::Location::cuda(0);

/// It is written as if there were no capture. Both ways to allocate go to the pool.
void step(const char* input, char* output, cudaStream_t stream) {
  const tally::Buffer first(kSize, kGpu, stream);
  const tally::DeviceResource resource;
  void* const second = resource.allocate(stream, kSize);
  check(cudaMemcpyAsync(first.data(), input, kSize, cudaMemcpyDefault, stream));
  check(cudaMemcpyAsync(second, first.data(), kSize, cudaMemcpyDefault, stream));
  check(cudaMemcpyAsync(output, second, kSize, cudaMemcpyDefault, stream));
  resource.deallocate(stream, second, kSize);
}

bool capture_and_launch(cudaStream_t stream) {
  tally::PinnedResource pinned(stream);
  std::pmr::vector<char> input(kSize, &pinned);
  std::pmr::vector<char> output(kSize, &pinned);

  const tally::GraphPool pool(kGpu);  // It has to outlast the launches.
  cudaGraph_t graph = nullptr;
  {
    const tally::CaptureScope scope(pool, stream);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    step(input.data(), output.data(), stream);
    check(cudaStreamEndCapture(stream, &graph));
  }
  cudaGraphExec_t launchable = nullptr;
  check(cudaGraphInstantiate(&launchable, graph, 0));

  bool right = true;
  for (char value = 1; value <= 3; ++value) {
    tally::Allocator::process().release();  // This takes nothing from the graph.
    std::fill(input.begin(), input.end(), value);
    check(cudaGraphLaunch(launchable, stream));
    check(cudaStreamSynchronize(stream));
    right &= output == input;
  }
  check(cudaGraphExecDestroy(launchable));
  check(cudaGraphDestroy(graph));
  return right;
}

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const bool right = capture_and_launch(stream);
  check(cudaStreamDestroy(stream));
  return report(right, tally::Allocator::process().figures());
}
