// A steady clock that a test can put forward, so that a release which comes after 20 s of a job
// takes no time. It stands in for the C++ library's, and has to be loaded before that.
#include <atomic>
#include <chrono>
#include <ctime>

namespace {

std::atomic<int> skipped_seconds = 0;

}  // namespace

#pragma GCC visibility push(default)

extern "C" void stand_in_skip_seconds(int seconds) {
  skipped_seconds += seconds;
}

std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time_point(seconds(time.tv_sec + skipped_seconds) + nanoseconds(time.tv_nsec));
}

#pragma GCC visibility pop
