#include "accounting/mutex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>

namespace tally {
namespace {

// std::atomic::wait has no time limit. Leaves errno alone, as a free should.
void futex(std::atomic<int>& word, int operation, const timespec* limit) {
  const int error = errno;
  syscall(SYS_futex, &word, operation, 1, limit);
  errno = error;
}

}  // namespace

void Mutex::wait_for_turn() noexcept {
  // Long enough for a few hits.
  for (int look = 0; look < 1000; ++look) {
    if (held_.load(std::memory_order_relaxed) == 0 && try_lock()) return;
  }
  constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 10'000'000};
  // A thread that has slept sets the flag again, on behalf of those that still do.
  for (sleepers_ = true; !try_lock(); sleepers_ = true) {
    futex(held_, FUTEX_WAIT_PRIVATE, &kLongestSleep);
  }
}

void Mutex::wake_one() noexcept {
  sleepers_ = false;
  futex(held_, FUTEX_WAKE_PRIVATE, nullptr);
}

}  // namespace tally
