// The timer beside a real driver's rules. The numbers are those of the table in docs/testing.md.
#include <atomic>

#include "command/replay/metered_backend.h"
#include "tests/support/cuda_fixture.h"
#include "tests/support/errors.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

/// Ten seconds pass in each real hundredth of one.
class Hurried final : public MeteredBackend {
 public:
  Hurried() : MeteredBackend(make_cuda_backend()) {}
  Nanos now() override { return (MeteredBackend::now() - start_) * 1000; }

 private:
  const Nanos start_ = MeteredBackend::now();
};

class TimerThread : public OnCuda {
 protected:
  /// On the second of two devices, with work still queued on the freed block. Segments go back only
  /// under a setting that allows a wait.
  Stream shrink() {
    stand_in::reset({.devices = 2});
    allocator.emplace(
        std::make_shared<Hurried>(),
        Settings{}.with(concat("mode=", GetParam(),
                               ",timer=on,release_policy=adaptive,release_threshold=64MiB",
                               pages() ? "" : ",cache_limit=0")));
    use_device(1);
    const Stream stream = new_stream();
    allocator->deallocate(use(128 * kMiB, stream, kCuda1), stream);
    return stream;
  }

  static bool returns_all() {
    for (int round = 0; round < 30'000 && stand_in::held_bytes(1) > 0; ++round) {
      std::this_thread::sleep_for(10ms);
    }
    return stand_in::held_bytes(1) == 0;
  }
};

// H35
TEST_P(TimerThread, WaitsForQueuedWorkAndOpensNoContext) {
  shrink();
  std::this_thread::sleep_for(1500ms);
  EXPECT_EQ(stand_in::held_bytes(1), 128 * kMiB);
  stand_in::finish_all();
  EXPECT_TRUE(returns_all());
  EXPECT_FALSE(stand_in::ever_had_context(0));
}

// H36
TEST_P(TimerThread, ACaptureBeginsOnlyAfterItsStepAndIsThenLeftAlone) {
  const Stream stream = shrink();
  std::atomic<int> stage = 0;
  stand_in::before_call(pages() ? "cuMemUnmap" : "cuMemFree", [&] {
    if (stage > 0) return;
    stage = 1;
    std::this_thread::sleep_for(200ms);
    stage = 2;
  });
  stand_in::finish_all();
  while (stage == 0) std::this_thread::sleep_for(1ms);
  allocator->device(kCuda1).captures.begin(stream);
  EXPECT_EQ(stage, pages() ? 1 : 2) << "unmapping does a capture no harm, and is not waited for";
  while (stage == 1) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(300ms);
  ok(cuStreamBeginCapture(cu(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
  const std::uint64_t calls = stand_in::total_calls();
  std::this_thread::sleep_for(600ms);
  EXPECT_EQ(stand_in::total_calls(), calls);
  end_valid_capture(stream);
  allocator->device(kCuda1).captures.end(stream);
  EXPECT_TRUE(returns_all());
  stop();
}

// H37
TEST_P(TimerThread, MakesNoCallOnceTheProcessIsExiting) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_a_release_owed = [this] {
    // Like a driver's own exit handler, this one is older than the timer's.
    std::atexit([] {
      stand_in::shut_down();
      std::this_thread::sleep_for(1s);
      std::_Exit(stand_in::take_violations().empty() ? 0 : 1);
    });
    shrink();
    std::exit(2);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(exit_with_a_release_owed(), testing::ExitedWithCode(0), "");
}

// H38
TEST_P(TimerThread, TouchesNothingThatAResetHasDestroyed) {
  for (const bool used_again : {false, true}) {
    shrink();
    std::this_thread::sleep_for(100ms);
    ok(cuDevicePrimaryCtxReset(1));
    if (used_again) use_device(1);
    std::this_thread::sleep_for(700ms);
    EXPECT_THAT([&] { allocator->allocate({kGiB / 2, kCuda1}); },
                fails_with(Errc::kDriver, "has been reset"));
    stop();
  }
}

TALLY_IN_EACH_MODE(TimerThread);

}  // namespace
}  // namespace tally::test
