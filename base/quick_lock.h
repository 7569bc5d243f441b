// A lock that takes one atomic instruction to lock and none to unlock. std::mutex takes one for
// each, and those are the slowest instructions of a cache hit.
//
// The price is that an unlock can overlook a thread that is just going to sleep. So no thread
// sleeps for longer than a millisecond before it looks again.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <ctime>

namespace tally {

class QuickLock {
 public:
  using Clock = std::chrono::steady_clock;

  bool try_lock() {
    int expected = kUnlocked;
    return state_.compare_exchange_strong(expected, kLocked, std::memory_order_acquire,
                                          std::memory_order_relaxed);
  }

  void lock() {
    if (!try_lock()) [[unlikely]] {
      try_lock_until(Clock::time_point::max());
    }
  }

  [[gnu::noinline]] bool try_lock_until(Clock::time_point deadline) {
    constexpr timespec kLongestSleep{.tv_nsec = 1'000'000};
    while (state_.exchange(kAwaited, std::memory_order_acquire) != kUnlocked) {
      if (Clock::now() >= deadline) return false;
      futex(FUTEX_WAIT_PRIVATE, kAwaited, &kLongestSleep);
    }
    return true;
  }

  void unlock() {
    const int state = state_.load(std::memory_order_relaxed);
    state_.store(kUnlocked, std::memory_order_release);
    if (state == kAwaited) [[unlikely]] {
      futex(FUTEX_WAKE_PRIVATE, 1, nullptr);
    }
  }

 private:
  static constexpr int kUnlocked = 0;
  static constexpr int kLocked = 1;
  static constexpr int kAwaited = 2;  // locked, and a thread may be asleep

  [[gnu::noinline]] void futex(int operation, int value, const timespec* timeout) {
    const int callers_error = errno;
    syscall(SYS_futex, &state_, operation, value, timeout);
    errno = callers_error;
  }

  std::atomic<int> state_ = kUnlocked;
};

}  // namespace tally
