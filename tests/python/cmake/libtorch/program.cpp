// A LibTorch program with no Python. Its arguments are the things to do, in order.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <tallyalloc/torch.h>

#include <iostream>
#include <span>

namespace {

namespace native = c10::cuda::CUDACachingAllocator;
constexpr std::int64_t kMiB = 1 << 20;

void train() {
  at::manual_seed(0);
  const std::array weights{at::randn({64, 512}).requires_grad_(),
                           at::randn({512, 1}).requires_grad_()};
  for (std::int64_t step = 0; step < 20; ++step) {
    const at::Tensor batch = at::randn({100 + (step * 379 % 1000), 64});
    const at::Tensor loss = batch.mm(weights[0]).tanh().mm(weights[1]).square().mean();
    loss.backward();
    const at::NoGradGuard no_grad;
    for (const at::Tensor& it : weights) {
      it.sub_(it.grad(), 0.01);
      it.mutable_grad().reset();
    }
    std::cout << "loss " << std::hexfloat << loss.item<float>() << "\n";
  }
}

at::Tensor on_gpu(std::int64_t mib) {
  return at::empty({mib * kMiB}, at::TensorOptions(at::kCUDA).dtype(at::kByte));
}

void use_gpu() {
  const at::Tensor values = at::randn({1000});
  const at::Tensor kept = on_gpu(6);
  std::cout << "allocator " << native::name() << "\n"
            << "allocated " << native::getDeviceStats(0).allocated_bytes[0].current << "\n"
            << "copied " << values.pin_memory().cuda().cpu().equal(values) << "\n";

  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const void* const captured = on_gpu(8).data_ptr();
  graph.capture_end();
  native::emptyCache();
  graph.replay();
  std::size_t in_pool = 0;
  for (const auto& it : native::snapshot(graph.pool()).segments) in_pool += it.total_size;
  std::cout << "pool_kept " << (in_pool >= 8 * kMiB && on_gpu(8).data_ptr() != captured) << "\n";
}

void print_ledger() {
  for (const auto& [name, where] : {std::pair("gpu", tally::Location::all(TALLY_CUDA)),
                                    std::pair("host", tally::Location::host()),
                                    std::pair("pinned", tally::Location::pinned())}) {
    std::cout << name << " " << tally::Allocator::process().figures(where).peak_allocated << "\n";
  }
}

}  // namespace

int main(int count, char** arguments) try {
  for (const std::string_view word : std::span(arguments + 1, arguments + count)) {
    if (word == "install") tally::install_in_torch();
    if (word == "install-pinned")
      tally::install_in_torch({.settings = "limit=0.5", .pinned = true});
    if (word == "install-badly") tally::install_in_torch({.settings = "limt=0.5"});
    if (word == "train") train();
    if (word == "gpu") use_gpu();
  }
  print_ledger();
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
