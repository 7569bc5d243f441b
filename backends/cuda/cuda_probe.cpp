#include <array>
#include <map>
#include <sstream>
#include <utility>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/driver.h"
#include "base/attempt.h"

namespace tally {
namespace cuda {
namespace {

constexpr const char* kKernel =
#include "backends/cuda/probe_kernel.inc"
    ;

/// Small enough for two kernels to be on any device at once.
constexpr unsigned kBlocks = 16;
constexpr unsigned kThreads = 256;

std::string kernel_text(bool overlaps) {
  constexpr std::string_view kSwitchedOff = "// overlap: ";
  std::istringstream lines(kKernel);
  std::string text;
  for (std::string line; std::getline(lines, line);) {
    if (overlaps && line.ends_with("// plain")) continue;
    if (overlaps && line.starts_with(kSwitchedOff)) line.erase(0, kSwitchedOff.size());
    text.append(line).append("\n");
  }
  return text;
}

class CudaProbe final : public Probe {
 public:
  bool can_overlap(int device) override {
    int major = 0;
    driver_.call(&Api::attribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                 driver_.handle(device));
    return major >= 9;
  }

  void prepare(int device) override {
    const Driver::InContext scope(driver_, device);
    for (const bool overlaps : {false, true}) {
      if (overlaps && !can_overlap(device)) continue;
      CUmodule module = nullptr;
      driver_.call(&Api::load_module, &module, kernel_text(overlaps).c_str());
      driver_.call(&Api::module_function, &kernels_[{device, overlaps}], module, "tally_write");
    }
  }

  void queue(int device, Stream stream, const Write& write) override {
    CUlaunchAttribute overlap{};
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{.gridDimX = kBlocks,
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = kThreads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .hStream = native(stream),
                                .attrs = &overlap,
                                .numAttrs = write.overlaps ? 1U : 0U};
    Write copy = write;
    auto words = static_cast<std::uint32_t>(write.size / sizeof write.seed);
    auto delay = static_cast<std::uint64_t>(write.delay.count());
    std::array<void*, 5> arguments{&copy.to, &copy.from, &words, &copy.seed, &delay};
    const Driver::InContext scope(driver_, device);
    driver_.call(&Api::launch, &config, kernels_.at({device, write.overlaps}), arguments.data(),
                 nullptr);
  }

  void begin_capture(int device, Stream stream) override {
    const Driver::InContext scope(driver_, device);
    driver_.call(&Api::begin_capture, native(stream), CU_STREAM_CAPTURE_MODE_GLOBAL);
  }

  std::function<void()> end_capture(int device, Stream stream) override {
    const Driver::InContext scope(driver_, device);
    CUgraph graph = nullptr;
    CUgraphExec made = nullptr;
    driver_.call(&Api::end_capture, native(stream), &graph);
    driver_.call(&Api::instantiate_graph, &made, graph, 0ULL);
    driver_.call(&Api::destroy_graph, graph);
    const std::shared_ptr<CUgraphExec_st> runnable(made, [this](CUgraphExec it) {
      attempt([&] { driver_.call(&Api::destroy_runnable_graph, it); });
    });
    return [this, device, stream, runnable] {
      const Driver::InContext launching(driver_, device);
      driver_.call(&Api::launch_graph, runnable.get(), native(stream));
    };
  }

 private:
  Driver driver_;
  std::map<std::pair<int, bool>, CUfunction> kernels_;  // by device, and whether it overlaps
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Probe> make_cuda_probe() {
  return std::make_unique<cuda::CudaProbe>();
}

}  // namespace tally
