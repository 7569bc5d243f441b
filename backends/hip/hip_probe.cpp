#include <algorithm>
#include <thread>

#include "backends/hip/hip_backend.h"
#include "backends/hip/runtime.h"
#include "base/attempt.h"

namespace tally {
namespace hip {
namespace {

/// Holds up the stream for as many nanoseconds as the pointer's value.
void hold_up(hipStream_t /*stream*/, hipError_t /*status*/, void* delay) {
  std::this_thread::sleep_for(Nanos(reinterpret_cast<std::intptr_t>(delay)));
}

class HipProbe final : public Probe {
 public:
  bool can_overlap(int /*device*/) override { return false; }
  void prepare(int /*device*/) override {}

  void queue(int device, Stream stream, const Write& write) override {
    const Runtime::OnDevice scope(runtime_, device);
    if (write.delay > Nanos{}) {
      runtime_.call(&Api::add_callback, native(stream), &hold_up,
                    reinterpret_cast<void*>(write.delay.count()), 0U);
    }
    if (write.from != 0) {
      runtime_.call(&Api::copy_to_host, pointer_to(write.to), pointer_to(write.from), write.size,
                    native(stream));
      return;
    }
    for (Bytes done = 0; done < write.size; done += kMiB) {
      runtime_.call(&Api::fill, pointer_to(write.to + done),
                    static_cast<int>(write.seed + done / kMiB),
                    std::min(kMiB, write.size - done) / sizeof write.seed, native(stream));
    }
  }

  void begin_capture(int device, Stream stream) override {
    const Runtime::OnDevice scope(runtime_, device);
    runtime_.call(&Api::begin_capture, native(stream), hipStreamCaptureModeGlobal);
  }

  std::function<void()> end_capture(int device, Stream stream) override {
    const Runtime::OnDevice scope(runtime_, device);
    hipGraph_t graph = nullptr;
    hipGraphExec_t made = nullptr;
    runtime_.call(&Api::end_capture, native(stream), &graph);
    runtime_.call(&Api::instantiate_graph, &made, graph, nullptr, nullptr, std::size_t{0});
    runtime_.call(&Api::destroy_graph, graph);
    const std::shared_ptr<std::remove_pointer_t<hipGraphExec_t>> runnable(
        made, [this](hipGraphExec_t it) {
          attempt([&] { runtime_.call(&Api::destroy_runnable_graph, it); });
        });
    return [this, device, stream, runnable] {
      const Runtime::OnDevice launching(runtime_, device);
      runtime_.call(&Api::launch_graph, runnable.get(), native(stream));
    };
  }

 private:
  Runtime runtime_;
};

}  // namespace
}  // namespace hip

std::unique_ptr<Probe> make_hip_probe() {
  return std::make_unique<hip::HipProbe>();
}

}  // namespace tally
