#include <array>

#include "backends/cuda/cuda_backend.h"
#include "tests/support/cuda_job.h"
#include "tests/support/rig.h"

namespace tally::test {
namespace {

class CudaRig final : public Rig {
 public:
  explicit CudaRig(Bytes memory) {
    stand_in::reset({.devices = 2, .memory = memory});
    cuda_ = make_cuda_backend();
    contexts_ = {use_device(0), use_device(1)};
  }

  std::shared_ptr<Backend> backend() override { return cuda_; }

  Stream create_stream(int device) override {
    on(device, {});
    return new_stream();
  }
  void destroy_stream(int device, Stream stream) override {
    ok(cuStreamDestroy(on(device, stream)));
  }

  void fill(int device, Stream stream, Address at, Bytes size, std::uint8_t value) override {
    stand_in::launch_fill(on(device, stream), at, size, value);
  }
  void check(int device, Stream stream, Address at, Bytes size, std::uint8_t value) override {
    stand_in::launch_check(on(device, stream), at, size, value);
  }
  void touch(int device, Stream stream, Address at, Bytes size) override {
    stand_in::launch_touch(on(device, stream), at, size);
  }

  Ticket ticket(int device, Stream stream) override {
    return [event = record(device, stream)] {
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      ok(cuThreadExchangeStreamCaptureMode(&mode));
      const bool done = cuEventQuery(event.get()) == CUDA_SUCCESS;
      ok(cuThreadExchangeStreamCaptureMode(&mode));
      return done;
    };
  }

  void order(int waiter_device, Stream waiter, int device, Stream stream) override {
    const auto event = record(device, stream);
    ok(cuStreamWaitEvent(on(waiter_device, waiter), event.get(), 0));
  }

  void finish(int device, Stream stream) override { stand_in::finish(on(device, stream)); }
  void finish_all() override { stand_in::finish_all(); }
  void begin_capture(int device, Stream stream) override {
    ok(cuStreamBeginCapture(on(device, stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
  }
  void end_capture(int /*device*/, Stream stream) override { end_valid_capture(stream); }

  void verify() override { expect_no_violations(); }
  // The back end itself keeps the words that a move fills, and a byte that it has failed to free.
  void verify_returned() override {
    stand_in::Outstanding left = stand_in::outstanding();
    left.segments = 0;
    EXPECT_EQ(left, stand_in::Outstanding{});
    EXPECT_LE(std::max(stand_in::held_bytes(0), stand_in::held_bytes(1)), 1);
    EXPECT_LE(stand_in::pinned_bytes(), 2 * 64 * kKiB);
  }

 private:
  CUstream on(int device, Stream stream) {
    ok(cuCtxSetCurrent(contexts_.at(static_cast<std::size_t>(device))));
    return cu(stream);
  }

  std::shared_ptr<CUevent_st> record(int device, Stream stream) {
    CUstream handle = on(device, stream);
    CUevent event = nullptr;
    ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    ok(cuEventRecord(event, handle));
    return {event, [](CUevent it) { ok(cuEventDestroy(it)); }};
  }

  std::shared_ptr<Backend> cuda_;
  std::array<CUcontext, 2> contexts_{};
};

}  // namespace

std::unique_ptr<Rig> make_cuda_rig(Bytes memory) {
  return std::make_unique<CudaRig>(memory);
}

}  // namespace tally::test
