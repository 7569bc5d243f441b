// The library's one kind of mutex: a std::mutex that a forked child always finds unlocked.
// scripts/layers.py refuses any other kind. A fork waits for it, so it must not be held across a
// wait for a device or for another process.
#pragma once

#include <mutex>

#include "accounting/fork_guard.h"

namespace tally {

class Mutex {
 public:
  void lock() { mutex_.lock(); }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
  ForkGuard::Entry entry_{mutex_};
};

}  // namespace tally
