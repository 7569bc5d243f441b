#include <vector>

#include "backends/hip/hip_backend.h"
#include "backends/hip/runtime.h"
#include "base/attempt.h"

namespace tally {
namespace hip {
namespace {

// Relaxed throughout, because the trial of pages uses one, and may run beside a capture.
class HipExecutor final : public Executor {
 public:
  ~HipExecutor() override {
    for (hipStream_t it : streams_) attempt([&] { runtime_.call(&Api::destroy_stream, it); });
  }

  Stream create_stream(int device) override {
    const Runtime::Relaxed scope(runtime_, device);
    hipStream_t stream = nullptr;
    runtime_.call(&Api::create_stream, &stream, unsigned{hipStreamNonBlocking});
    streams_.push_back(stream);
    return Stream{reinterpret_cast<std::uintptr_t>(stream)};
  }

  void fill(int device, Stream stream, Address address, Bytes size, std::uint32_t word) override {
    const Runtime::Relaxed scope(runtime_, device);
    runtime_.call(&Api::fill, pointer_to(address), static_cast<int>(word), size / sizeof word,
                  native(stream));
  }

  void copy_out(int device, Stream stream, Address from, Bytes size, Address to) override {
    const Runtime::Relaxed scope(runtime_, device);
    runtime_.call(&Api::copy_to_host, pointer_to(to), pointer_to(from), size, native(stream));
  }

  void synchronize(int device, Stream stream) override {
    const Runtime::Relaxed scope(runtime_, device);
    runtime_.call(&Api::synchronize_stream, native(stream));
  }

 private:
  Runtime runtime_;
  std::vector<hipStream_t> streams_;
};

}  // namespace
}  // namespace hip

std::unique_ptr<Executor> make_hip_executor() {
  return std::make_unique<hip::HipExecutor>();
}

}  // namespace tally
