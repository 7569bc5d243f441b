// An allocator on the shipped CUDA back end and the stand-in driver, in each mode.
// Any misuse of the driver fails the test.
#pragma once

#include <optional>
#include <thread>

#include "allocator/allocator.h"
#include "backends/cuda/cuda_backend.h"
#include "base/text.h"
#include "tests/support/cuda_job.h"
#include "tests/support/errors.h"

namespace tally::test {

inline constexpr Device kCuda0{DeviceType::kCuda, 0};
inline constexpr Device kCuda1{DeviceType::kCuda, 1};
inline constexpr Bytes kBlock = 16 * kMiB;  // large enough for a segment to itself

class OnCuda : public testing::TestWithParam<const char*> {
 protected:
  void TearDown() override { stop(); }

  /// Makes no context current.
  void start_cold(std::string_view settings, const stand_in::Config& config) {
    stop();
    stand_in::reset(config);
    allocator.emplace(make_cuda_backend(),
                      Settings{}.with(concat("mode=", GetParam(), ",", settings)));
  }

  void start(std::string_view settings = "", const stand_in::Config& config = {}) {
    start_cold(settings, config);
    use_device(0);
  }

  void stop() {
    if (!allocator) return;
    stand_in::set_waits_block(false);
    allocator->validate();
    allocator.reset();
    stand_in::finish_all();
    expect_no_violations();
  }

  /// A block with a kernel queued on it. Its device is the current one.
  Address use(Bytes size, Stream stream = Stream::kDefault, Device device = kCuda0) {
    const Address block = allocator->allocate({size, device, stream});
    stand_in::launch_touch(cu(stream), block, size);
    return block;
  }

  Address use_and_free(Bytes size, Stream stream = Stream::kDefault) {
    const Address block = use(size, stream);
    allocator->deallocate(block, stream);
    return block;
  }

  /// Runs `job` on a new thread, with device 0 current there.
  template <typename Job>
  static std::jthread on_thread(Job job) {
    return std::jthread([job] {
      use_device(0);
      job();
    });
  }

  static void until_a_thread_blocks() {
    while (stand_in::blocked_threads() == 0) std::this_thread::yield();
  }

  static std::uint64_t waits_and_frees() {
    return stand_in::calls("cuMemFree") + stand_in::calls("cuEventSynchronize") +
           stand_in::calls("cuStreamSynchronize") + stand_in::calls("cuCtxSynchronize");
  }

  /// What the allocator holds of a device. A wait for the device allocates and frees one byte,
  /// which stays until the next wait if the driver fails that free.
  static Bytes held_by_cache(int device = 0) { return stand_in::held_bytes(device) & ~Bytes{1}; }

  static bool pages() { return std::string_view(GetParam()) == "pages"; }
  Tally tally() { return allocator->ledger.snapshot().sum(); }

  std::optional<Allocator> allocator;
};

#define TALLY_IN_EACH_MODE(suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(EachMode, suite, testing::Values("pages", "segments"), \
                           [](const auto& it) { return std::string(it.param); })
#define TALLY_WITH_PAGES(suite) INSTANTIATE_TEST_SUITE_P(Pages, suite, testing::Values("pages"))

}  // namespace tally::test
