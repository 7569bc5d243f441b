// A lock that takes one atomic instruction to lock and none to unlock. std::mutex takes one for
// each, and those are the slowest instructions of a cache hit (see docs/benchmarks.md).
//
// An unlock stores to `locked_` and then reads `awaited_`. A thread that is going to sleep stores
// to `awaited_` and then reads `locked_`. One must see the other's store, which takes a memory
// fence on both sides. The sleeper pays for both: membarrier() runs a fence on every thread of the
// process.
//
// So unlock() touches the lock after another thread can have it. It must outlive every such call.
#pragma once

#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>

namespace tally {

class QuickLock {
 public:
  using Clock = std::chrono::steady_clock;

  bool try_lock() { return !locked_.exchange(true, std::memory_order_acquire); }

  void lock() {
    if (!try_lock()) [[unlikely]] {
      try_lock_until(Clock::time_point::max());
    }
  }

  [[gnu::noinline]] bool try_lock_until(Clock::time_point deadline) {
    for (;;) {
      // The flag stays set once this thread has the lock, as others may be asleep.
      awaited_ = 1;
      if (try_lock()) return true;
      const bool fenced = fence_all_threads();
      if (try_lock()) return true;
      if (Clock::now() >= deadline) return false;
      // Where a sandbox refuses the fence, a wake-up can be missed, so the sleep is short.
      constexpr timespec kNap{.tv_nsec = 1'000'000};
      const bool for_ever = fenced && deadline == Clock::time_point::max();
      system_call(SYS_futex, &awaited_, FUTEX_WAIT_PRIVATE, 1, for_ever ? nullptr : &kNap);
    }
  }

  void unlock() {
    locked_.store(false, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (awaited_.load(std::memory_order_relaxed) != 0) [[unlikely]] {
      wake_one();
    }
  }

 private:
  static bool fence_all_threads() {
    const auto call = [](int command) { return system_call(SYS_membarrier, command, 0, 0); };
    return call(MEMBARRIER_CMD_PRIVATE_EXPEDITED) ||
           (call(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
            call(MEMBARRIER_CMD_PRIVATE_EXPEDITED));
  }

  [[gnu::noinline]] void wake_one() {
    awaited_ = 0;
    system_call(SYS_futex, &awaited_, FUTEX_WAKE_PRIVATE, 1);
  }

  /// Leaves errno as it was.
  static bool system_call(auto... arguments) {
    const int callers_error = errno;
    const bool worked = syscall(arguments...) == 0;
    errno = callers_error;
    return worked;
  }

  std::atomic<bool> locked_ = false;
  std::atomic<int> awaited_ = 0;
};

}  // namespace tally
