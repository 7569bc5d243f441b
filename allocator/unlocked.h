// Gives up a lock for one scope: around a slow driver call, a wait, or a user's callback.
#pragma once

#include <mutex>

#include "accounting/mutex.h"

namespace tally {

using Lock = std::unique_lock<Mutex>;

class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

}  // namespace tally
