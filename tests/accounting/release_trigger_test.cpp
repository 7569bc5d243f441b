#include "accounting/release_trigger.h"

#include <gtest/gtest.h>

namespace tally {
namespace {

using namespace std::chrono_literals;

class Trigger : public testing::Test {
 protected:
  void use(Bytes size) {
    tally.count_allocation(size, size);
    trigger.note_allocation(tally);
    tally.count_free(size, size);
  }

  /// Uses `size` once a second from `now` on, until a release is decided on.
  Bytes shrink_to(Bytes size) {
    for (int second = 0; second < 3600; ++second) {
      use(size);
      if (const auto keep = trigger.decide(tally, now += 1s)) return *keep;
    }
    return kUnlimited;
  }

  ReleaseTrigger trigger;
  Tally tally;
  Nanos now{};
};

TEST_F(Trigger, IsCrossedExactlyAtTheThresholdAndStartsAgainFromZero) {
  trigger.configure(100, ReleasePolicy::kStrict);
  use(99);
  EXPECT_FALSE(trigger.crossed(tally));
  use(1);
  EXPECT_TRUE(trigger.crossed(tally));
  EXPECT_EQ(trigger.decide(tally, now), 0);
  use(50);
  trigger.count_release(tally, 0, now);
  use(99);
  EXPECT_FALSE(trigger.crossed(tally));
  EXPECT_EQ(tally.releases, 1);
}

TEST_F(Trigger, IsNeverCrossedWhenOff) {
  trigger.configure(0, ReleasePolicy::kStrict);
  use(kTiB);
  EXPECT_FALSE(trigger.crossed(tally));
}

TEST_F(Trigger, ASkipIsCountedOnceAndLeavesTheFreedCountExact) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(120);
  EXPECT_EQ(trigger.decide(tally, now), std::nullopt);
  trigger.skip(tally);
  trigger.skip(tally);
  EXPECT_EQ(tally.releases_skipped, 1);
  EXPECT_EQ(tally.freed_since_release, 120);
  EXPECT_TRUE(trigger.review_due(now + 10s));
  use(99);
  EXPECT_FALSE(trigger.crossed(tally));
  use(1);
  EXPECT_TRUE(trigger.crossed(tally));
}

TEST_F(Trigger, AdaptiveLeavesASteadyJobAlone) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(1000);
  EXPECT_EQ(shrink_to(900), kUnlimited);
}

TEST_F(Trigger, AdaptiveKeepsTheRecentPeakAndBacksOffOnceMemoryIsBoughtBack) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(32000);
  EXPECT_EQ(shrink_to(3200), 3300);
  EXPECT_EQ(now, 20s);
  trigger.count_release(tally, 28700, now);

  trigger.note_growth(28700, now);
  use(32000);
  EXPECT_EQ(shrink_to(3200), 3300);
  EXPECT_EQ(now, 60s);
}

}  // namespace
}  // namespace tally
