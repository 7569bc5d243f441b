#include "accounting/growth.h"

#include <gtest/gtest.h>

#include <functional>
#include <random>

namespace tally {
namespace {

/// Watches one holder for that many steps, and gives the bytes for each step that it is found to
/// gain. `holder` gives its blocks and their size.
Bytes growth_of(std::uint64_t steps,
                const std::function<std::pair<std::uint64_t, Bytes>(std::uint64_t)>& holder) {
  GrowthWatch<int> watch;
  for (std::uint64_t step = 1; step <= steps; ++step) {
    if (!watch.wants(step)) continue;
    watch.begin_sample(step);
    const auto [blocks, size] = holder(step);
    if (blocks > 0) watch.add(0, blocks * size, blocks);
  }
  const auto found = watch.findings();
  return found.empty() ? 0 : found[0].trend.per_step;
}

TEST(Growth, OfOneBlockAtEachStepIsExactInAJobOfAnyLength) {
  for (const std::uint64_t steps : {8U, 100U, 1'000'000U}) {
    EXPECT_EQ(growth_of(steps, [](std::uint64_t step) { return std::pair(step, Bytes{512}); }),
              512);
  }
}

TEST(Growth, OfOneBlockThatIsReplacedByLargerOnesIsFound) {
  EXPECT_EQ(growth_of(20, [](std::uint64_t step) { return std::pair(1U, step * kKiB); }), kKiB);
}

TEST(Growth, AtEveryTenthStepIsFound) {
  const Bytes found = growth_of(200, [](std::uint64_t step) { return std::pair(step / 10, kMiB); });
  EXPECT_NEAR(static_cast<double>(found), 0.1 * kMiB, 0.05 * kMiB);
}

TEST(Growth, ThatBeginsLateIsFound) {
  EXPECT_GT(growth_of(1000, [](std::uint64_t step) { return std::pair(excess(step, 800), kMiB); }),
            0);
}

TEST(Growth, ThatHasEndedIsNoAlarm) {
  const auto filling_cache = [](std::uint64_t step) {
    return std::pair(std::min<std::uint64_t>(step, 10), kMiB);
  };
  EXPECT_EQ(growth_of(40, filling_cache), 0);
}

TEST(Growth, IsNotSeenInSizesThatVaryAtRandom) {
  int alarms = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto batches = [&](std::uint64_t) { return std::pair(7U, Bytes{1 + (random() % kMiB)}); };
    alarms += int{growth_of(20 + seed, batches) > 0};
  }
  EXPECT_EQ(alarms, 0);
}

TEST(Growth, TakesEverFewerSamples) {
  GrowthWatch<int> watch;
  int samples = 0;
  for (std::uint64_t step = 1; step <= 1'000'000; ++step) {
    if (!watch.wants(step)) continue;
    watch.begin_sample(step);
    ++samples;
  }
  EXPECT_LT(samples, 400);
}

}  // namespace
}  // namespace tally
