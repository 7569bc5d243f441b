// The timer's thread by itself.
#include "base/timer.h"

#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/support/forked.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

template <typename Condition>
bool comes_true(Condition condition) {
  for (int round = 0; round < 50'000 && !condition(); ++round) std::this_thread::sleep_for(1ms);
  return condition();
}

bool no_timer_thread() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "tallyalloc-idle") return false;
  }
  return true;
}

TEST(Timer, HasAThreadOnlyWhileThereIsWork) {
  std::atomic<int> steps_left = 0;
  Timer timer([&] { return --steps_left > 0 ? std::optional<Nanos>(1ms) : std::nullopt; });
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(comes_true(no_timer_thread));
    steps_left = 3;
    timer.wake();
    EXPECT_TRUE(comes_true([&] { return steps_left <= 0; }));
  }
}

TEST(Timer, AWakeDuringTheLastStepIsNotLost) {
  std::atomic<int> steps = 0;
  Timer timer([&]() -> std::optional<Nanos> {
    if (steps == 1) ++steps;
    if (steps == 0) steps = -1;
    comes_true([&] { return steps != -1; });
    return {};
  });
  timer.wake();
  ASSERT_TRUE(comes_true([&] { return steps == -1; }));
  timer.wake();
  steps = 1;
  EXPECT_TRUE(comes_true([&] { return steps == 2; }));
}

TEST(Timer, ItsEndWaitsForAStep) {
  std::atomic<int> stage = 0;
  {
    Timer timer([&]() -> std::optional<Nanos> {
      stage = 1;
      std::this_thread::sleep_for(100ms);
      stage = 2;
      return 1ms;
    });
    timer.wake();
    ASSERT_TRUE(comes_true([&] { return stage == 1; }));
  }
  EXPECT_EQ(stage, 2);
}

TEST(Timer, AChildForkedDuringAStepStartsItsOwnThreadAndCanExit) {
  // This runs after the timer's own exit handler, and before a leak check, which would count what
  // the parent's thread has left in the child.
  static std::optional<int> childs_status;
  std::atexit([] {
    if (childs_status) std::_Exit(*childs_status);
  });
  std::atomic<int> steps = 0;
  std::atomic<bool> stall = true;
  Timer timer([&]() -> std::optional<Nanos> {
    ++steps;
    comes_true([&] { return !stall; });
    return {};
  });
  timer.wake();
  ASSERT_TRUE(comes_true([&] { return steps == 1; }));
  std::fflush(nullptr);
  EXPECT_TRUE(holds_in_child([&]() -> bool {
    stall = false;
    timer.wake();
    childs_status = comes_true([&] { return steps > 1; }) ? 0 : 1;
    std::exit(2);  // NOLINT(concurrency-mt-unsafe)
  }));
  stall = false;
}

}  // namespace
}  // namespace tally::test
