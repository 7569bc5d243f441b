// A mutex that costs one atomic step where std::mutex costs two and two calls, which is a third of
// a cache hit.
//
// unlock() does not fence between letting go and looking for sleepers, so in theory it can miss one
// that is just arriving. Sleep is therefore bounded. Exclusion does not depend on any of that.
#pragma once

#include <atomic>

namespace tally {

class Mutex {
 public:
  bool try_lock() { return held_.exchange(1, std::memory_order_acquire) == 0; }

  void lock() {
    if (!try_lock()) [[unlikely]] {
      wait_for_turn();
    }
  }

  void unlock() {
    held_.store(0, std::memory_order_release);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed)) [[unlikely]] {
      wake_one();
    }
  }

 private:
  void wait_for_turn() noexcept;
  void wake_one() noexcept;

  std::atomic<int> held_ = 0;
  std::atomic<bool> sleepers_ = false;  // there may be some
};

}  // namespace tally
