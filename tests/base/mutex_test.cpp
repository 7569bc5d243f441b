#include "base/mutex.h"

#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <thread>

#include "tests/support/forked.h"

namespace tally::test {
namespace {

TEST(Mutex, IsUnlockedInAChildWhateverTheOrderInWhichThreadsNestIt) {
  std::array<Mutex, 3> mutexes;
  int first = 0;
  int second = 0;
  const auto change_both = [&](std::size_t outer) {
    return std::jthread([&, outer](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const MutexLock outside(mutexes[outer]);
        const MutexLock inside(mutexes[1]);
        ++first;
        const Mutex made_under_a_lock;
        ++second;
      }
    });
  };
  const std::array threads{change_both(0), change_both(2)};
  for (int child = 0; child < 30; ++child) {
    ASSERT_TRUE(holds_in_child([&]() TALLY_NO_LOCK_ANALYSIS {
      return mutexes[0].try_lock() && mutexes[1].try_lock() && mutexes[2].try_lock() &&
             first == second;
    }));
  }
}

TEST(Mutex, LetsOneThreadInAtATimeAndLeavesNoneAsleep) {
  Mutex mutex;
  int count = 0;
  {
    std::array<std::jthread, 8> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < 5000; ++round) {
          const MutexLock lock(mutex);
          const int before = count;
          if (round % 100 == 0) std::this_thread::yield();
          count = before + 1;
        }
      });
    }
  }
  EXPECT_EQ(count, 8 * 5000);
}

// Each unlock here is the last, so a sleeper that it has overlooked would never wake.
TEST(Mutex, WakesAThreadThatGoesToSleepJustAsItIsUnlocked) {
  Mutex mutex;
  std::barrier line(2);
  int count = 0;
  const auto take_turns = [&] {
    for (int round = 0; round < 20'000; ++round) {
      line.arrive_and_wait();
      const MutexLock lock(mutex);
      for (int spin = round % 500; spin > 0; --spin)
        std::atomic_signal_fence(std::memory_order_seq_cst);
      ++count;
    }
  };
  {
    const std::jthread other(take_turns);
    take_turns();
  }
  EXPECT_EQ(count, 40'000);
}

TEST(ForkGuard, RunsAStepInEachChildForAsLongAsItsEntryLives) {
  Mutex mutex;
  int runs = 0;
  {
    const ForkGuard::Entry entry([&] {
      const MutexLock lock(mutex);
      ++runs;
    });
    EXPECT_TRUE(holds_in_child([&] { return runs == 1; }));
  }
  EXPECT_TRUE(holds_in_child([&] { return runs == 0; }));
}

}  // namespace
}  // namespace tally::test
