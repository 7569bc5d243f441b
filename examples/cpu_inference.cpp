// A small network serves batches of changing size, with its tensors in std::pmr containers. Memory
// that is reserved ahead means that no batch has to ask the system for any. It needs no GPU.
#include <tallyalloc/pmr.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <random>
#include <vector>

namespace {

using Tensor = std::pmr::vector<float>;
constexpr std::size_t kWidth = 16;
constexpr int kLayers = 3;

Tensor random_tensor(std::size_t rows, std::mt19937& random, std::pmr::memory_resource* memory) {
  std::normal_distribution<float> normal(0, 0.3F);
  Tensor tensor(rows * kWidth, memory);
  for (float& value : tensor) value = normal(random);
  return tensor;
}

/// relu(input * weights), in the input's memory resource.
Tensor layer(const Tensor& input, const Tensor& weights) {
  Tensor output(input.size(), input.get_allocator());
  for (std::size_t i = 0; i < output.size(); ++i) {
    const float* const row = &input[i - i % kWidth];
    float sum = 0;
    for (std::size_t k = 0; k < kWidth; ++k) sum += row[k] * weights[k * kWidth + i % kWidth];
    output[i] = std::max(sum, 0.0F);
  }
  return output;
}

/// Gives the sum of all outputs.
double serve(std::pmr::memory_resource* memory) {
  std::mt19937 random(1);
  std::pmr::vector<Tensor> network(memory);
  for (int i = 0; i < kLayers; ++i) network.push_back(random_tensor(kWidth, random, memory));
  double total = 0;
  for (int request = 0; request < 100; ++request) {
    Tensor batch = random_tensor(1 + random() % 256, random, memory);
    for (const Tensor& weights : network) batch = layer(batch, weights);
    for (const float value : batch) total += value;
  }
  return total;
}

}  // namespace

int main() try {
  const tally::Allocator allocator("limit=256MiB");
  allocator.reserve(256 << 10, tally::Location::host());
  const std::size_t reserved = allocator.figures().reserved;

  tally::HostResource memory(allocator);
  const bool right = serve(&memory) == serve(std::pmr::new_delete_resource());

  const tally_figures figures = allocator.figures();
  std::printf("%zu allocations, at most %zu bytes live, %zu bytes reserved while serving\n",
              figures.allocations, figures.peak_requested, figures.peak_reserved - reserved);
  std::puts(right ? "the outputs are right" : "the outputs are WRONG");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
