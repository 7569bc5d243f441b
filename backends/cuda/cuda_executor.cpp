#include <vector>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/driver.h"
#include "base/attempt.h"

namespace tally {
namespace cuda {
namespace {

class CudaExecutor final : public Executor {
 public:
  ~CudaExecutor() override {
    for (CUstream stream : streams_) attempt([&] { driver_.call(&Api::destroy_stream, stream); });
  }

  Stream create_stream(int device) override {
    const Driver::InContext scope(driver_, device);
    CUstream stream = nullptr;
    driver_.call(&Api::create_stream, &stream, unsigned{CU_STREAM_NON_BLOCKING});
    streams_.push_back(stream);
    return Stream{reinterpret_cast<std::uintptr_t>(stream)};
  }

  void fill(int device, Stream stream, Address address, Bytes size, std::uint32_t word) override {
    const Driver::InContext scope(driver_, device);
    driver_.call(&Api::fill, address, word, size / sizeof word, native(stream));
  }

  void copy_out(int device, Stream stream, Address from, Bytes size, Address to) override {
    const Driver::InContext scope(driver_, device);
    driver_.call(&Api::copy_to_host, reinterpret_cast<void*>(to), from, size, native(stream));
  }

  void synchronize(int device, Stream stream) override {
    const Driver::InContext scope(driver_, device);
    driver_.call(&Api::synchronize_stream, native(stream));
  }

 private:
  Driver driver_;
  std::vector<CUstream> streams_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Executor> make_cuda_executor() {
  return std::make_unique<cuda::CudaExecutor>();
}

}  // namespace tally
