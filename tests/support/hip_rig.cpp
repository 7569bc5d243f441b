#include "backends/hip/hip_backend.h"
#include "tests/support/hip_job.h"
#include "tests/support/rig.h"

namespace tally::test {
namespace hip_job {
namespace {

class HipRig final : public Rig {
 public:
  // With the two faults that the back-end contract is made to keep clear of.
  HipRig(Bytes memory, bool stream_ids) : stream_ids_(stream_ids) {
    stand_in_hip::reset({.devices = 2,
                         .memory = memory,
                         .version = stream_ids ? 702 : 604,
                         .faults = {.wide_unmap_breaks_address_free = true,
                                    .early_release_breaks_address_free = true}});
    hip_ = make_hip_backend();
  }

  std::shared_ptr<Backend> backend() override { return hip_; }
  bool has_stream_ids() const override { return stream_ids_; }

  Stream create_stream(int device) override {
    ok(hipSetDevice(device));
    return new_stream();
  }
  void destroy_stream(int device, Stream stream) override {
    ok(hipStreamDestroy(on(device, stream)));
  }

  void fill(int device, Stream stream, Address at, Bytes size, std::uint8_t value) override {
    stand_in_hip::launch_fill(on(device, stream), at, size, value);
  }
  void check(int device, Stream stream, Address at, Bytes size, std::uint8_t value) override {
    stand_in_hip::launch_check(on(device, stream), at, size, value);
  }
  void touch(int device, Stream stream, Address at, Bytes size) override {
    stand_in_hip::launch_touch(on(device, stream), at, size);
  }

  Ticket ticket(int device, Stream stream) override {
    return [event = record(device, stream)] { return stand_in_hip::has_finished(event.get()); };
  }

  void order(int waiter_device, Stream waiter, int device, Stream stream) override {
    const auto event = record(device, stream);
    ok(hipStreamWaitEvent(on(waiter_device, waiter), event.get(), 0));
  }

  void finish(int device, Stream stream) override { stand_in_hip::finish(on(device, stream)); }
  void finish_all() override { stand_in_hip::finish_all(); }
  void begin_capture(int device, Stream stream) override {
    ok(hipStreamBeginCapture(on(device, stream), hipStreamCaptureModeGlobal));
  }
  void end_capture(int /*device*/, Stream stream) override { end_valid_capture(stream); }

  void verify() override { expect_no_violations(); }
  void verify_returned() override {
    stand_in::Outstanding left = stand_in_hip::outstanding();
    // The back end itself keeps a byte that it has failed to free.
    for (const int device : {0, 1}) left.segments -= stand_in_hip::held_bytes(device) == 1 ? 1 : 0;
    EXPECT_EQ(left, stand_in::Outstanding{});
  }

 private:
  static hipStream_t on(int device, Stream stream) {
    ok(hipSetDevice(device));
    return native(stream);
  }

  static std::shared_ptr<ihipEvent_t> record(int device, Stream stream) {
    hipStream_t handle = on(device, stream);
    hipEvent_t event = nullptr;
    ok(hipEventCreateWithFlags(&event, hipEventDisableTiming));
    ok(hipEventRecord(event, handle));
    return {event, [](hipEvent_t it) { ok(hipEventDestroy(it)); }};
  }

  const bool stream_ids_;
  std::shared_ptr<Backend> hip_;
};

}  // namespace
}  // namespace hip_job

std::unique_ptr<Rig> make_hip_rig(Bytes memory, bool stream_ids) {
  return std::make_unique<hip_job::HipRig>(memory, stream_ids);
}

}  // namespace tally::test
