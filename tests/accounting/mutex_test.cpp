#include "accounting/mutex.h"

#include <gtest/gtest.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

namespace tally {
namespace {

TEST(Mutex, RefusesASecondHolderUntilTheFirstLetsGo) {
  Mutex mutex;
  ASSERT_TRUE(mutex.try_lock());
  EXPECT_FALSE(mutex.try_lock());
  mutex.unlock();
  EXPECT_TRUE(mutex.try_lock());
}

TEST(Mutex, LetsThreadsInOneAtATimeWhetherTheySpinOrSleep) {
  constexpr int kThreads = 4;
  constexpr int kTurns = 20'000;
  Mutex mutex;
  int count = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int turn = 0; turn < kTurns; ++turn) {
        const std::lock_guard guard(mutex);
        const int before = count;
        if (turn % 1000 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
        count = before + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(count, kThreads * kTurns);
}

TEST(Mutex, KeepsTheErrnoOfAThreadWhoseSleepRunsOut) {
  Mutex mutex;
  mutex.lock();
  const std::jthread waiter([&] {
    errno = EDOM;
    const std::lock_guard guard(mutex);
    EXPECT_EQ(errno, EDOM);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  mutex.unlock();
}

}  // namespace
}  // namespace tally
