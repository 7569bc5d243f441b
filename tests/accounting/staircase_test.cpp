#include "accounting/staircase.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace tally {
namespace {

/// One holder of a job that makes a hundred other calls in each iteration, of a second.
struct OneHolder {
  void add(Bytes size) { stairs.add(size, {++work, now().time}); }
  void end_iteration() { work += 100; }
  Staircase::Moment now() const { return {work, std::chrono::milliseconds(10 * work)}; }
  std::optional<Climb> climb() const { return stairs.climb(now(), 10); }

  Staircase stairs;
  std::uint64_t work = 0;
};

TEST(Staircase, FindsALeakAmongTemporariesAndItsRate) {
  for (const int iterations : {12, 100, 100'000}) {
    OneHolder it;
    for (int i = 0; i < iterations; ++i) {
      it.add(kMiB);
      it.add(50 * kMiB);
      it.stairs.remove(50 * kMiB);
      it.end_iteration();
    }
    ASSERT_TRUE(it.climb()) << iterations;
    EXPECT_TRUE(it.climb()->repeats);
    EXPECT_NEAR(static_cast<double>(it.climb()->per_second), kMiB, kMiB / 20);
  }
}

TEST(Staircase, FindsABlockThatIsReplacedByEverLargerOnes) {
  OneHolder it;
  for (Bytes size = kMiB; size < 40 * kMiB; size += kMiB) {
    it.add(size);
    if (size > kMiB) it.stairs.remove(size - kMiB);
    it.end_iteration();
  }
  EXPECT_TRUE(it.climb());
}

TEST(Staircase, ForgetsACacheThatHasFilledAndAHolderThatIsEmptied) {
  OneHolder it;
  for (int i = 0; i < 40; ++i, it.end_iteration()) it.add(kMiB);
  OneHolder emptied = it;
  ASSERT_TRUE(it.climb());
  for (int i = 0; i < 10; ++i) it.end_iteration();
  EXPECT_FALSE(it.climb());
  for (int i = 0; i < 40; ++i) emptied.stairs.remove(kMiB);
  EXPECT_FALSE(emptied.climb());
}

TEST(Staircase, NeverBlamesAFullQueueOfRandomSizes) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    OneHolder it;
    std::deque<Bytes> queue;
    const std::size_t length = 1 + seed % 8;
    for (int i = 0; i < 300; ++i, it.end_iteration()) {
      it.add(queue.emplace_back(1 + random() % kMiB));
      if (queue.size() > length) {
        it.stairs.remove(queue.front());
        queue.pop_front();
      }
      ASSERT_FALSE(i >= 50 && it.climb()) << "seed " << seed << ", iteration " << i;
    }
  }
}

}  // namespace
}  // namespace tally
