// An allocator on the shipped HIP back end and the stand-in runtime. Any misuse of that fails the
// test.
#pragma once

#include <optional>

#include "allocator/allocator.h"
#include "backends/hip/hip_backend.h"
#include "base/text.h"
#include "tests/support/errors.h"
#include "tests/support/hip_job.h"

namespace tally::test::hip_job {

namespace gpu = stand_in_hip;

inline constexpr Device kHip0{DeviceType::kHip, 0};
inline constexpr Device kHip1{DeviceType::kHip, 1};
inline constexpr Bytes kBlock = 16 * kMiB;  // large enough for a segment to itself
inline constexpr int kWithoutIds = 604;

class Hip : public testing::Test {
 protected:
  void TearDown() override { stop(); }

  void start(std::string_view settings = "", const gpu::Config& config = {}) {
    stop();
    gpu::reset(config);
    backend = make_hip_backend();
    allocator.emplace(backend, Settings{}.with(settings));
  }

  void stop() {
    if (allocator) allocator->validate();
    allocator.reset();
    gpu::finish_all();
    expect_no_violations();
  }

  /// A block with a kernel queued on it.
  Address use(Bytes size, Stream stream = Stream::kDefault,
              Lifetime lifetime = Lifetime::kUnknown) {
    const Address block = allocator->allocate(
        {.size = size, .device = kHip0, .stream = stream, .lifetime = lifetime});
    gpu::launch_touch(native(stream), block, size);
    return block;
  }

  Address use_and_free(Bytes size, Stream stream = Stream::kDefault) {
    const Address block = use(size, stream);
    allocator->deallocate(block, stream);
    return block;
  }

  /// Destroys a stream with its work queued, and gives the handle to a new one.
  static void recycle(Stream stream) {
    ok(hipStreamDestroy(native(stream)));
    ASSERT_EQ(new_stream(), stream);
  }

  std::string mode() { return allocator->device(kHip0).views.mode().text(); }

  std::shared_ptr<Backend> backend;
  std::optional<Allocator> allocator;
};

}  // namespace tally::test::hip_job
