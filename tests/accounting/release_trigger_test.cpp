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

  void release(Bytes size) {
    trigger.note_release(size, now);
    tally.count_release();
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

TEST_F(Trigger, IsReachedExactlyAtTheThresholdAndStartsAgainFromZero) {
  trigger.configure(100, ReleasePolicy::kStrict);
  use(99);
  EXPECT_FALSE(trigger.threshold_reached(tally));
  use(1);
  EXPECT_TRUE(trigger.threshold_reached(tally));
  EXPECT_EQ(trigger.decide(tally, now), 0);
  use(50);
  release(0);
  use(99);
  EXPECT_FALSE(trigger.threshold_reached(tally));
  EXPECT_EQ(tally.releases, 1);
}

TEST_F(Trigger, IsNeverReachedWhenOff) {
  trigger.configure(0, ReleasePolicy::kStrict);
  use(kTiB);
  EXPECT_FALSE(trigger.threshold_reached(tally));
}

TEST_F(Trigger, ASkipIsDueOnceAndLeavesTheFreedCountExact) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(120);
  EXPECT_EQ(trigger.decide(tally, now), std::nullopt);
  trigger.note_skip(tally);
  EXPECT_FALSE(trigger.threshold_reached(tally));
  EXPECT_EQ(tally.freed_since_release, 120);
  EXPECT_TRUE(trigger.review_due(now + 10s));
  use(99);
  EXPECT_FALSE(trigger.threshold_reached(tally));
  use(1);
  EXPECT_TRUE(trigger.threshold_reached(tally));
}

TEST_F(Trigger, AdaptiveLeavesASteadyJobAlone) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(1000);
  EXPECT_EQ(shrink_to(900), kUnlimited);
}

TEST_F(Trigger, AdaptiveKeepsTheRecentPeakAndBacksOffOnceMemoryIsNeededAgain) {
  trigger.configure(100, ReleasePolicy::kAdaptive);
  use(32000);
  EXPECT_EQ(shrink_to(3200), 3300);
  EXPECT_EQ(now, 20s);
  release(28700);

  trigger.note_growth(28700, now);
  use(32000);
  EXPECT_EQ(shrink_to(3200), 3300);
  EXPECT_EQ(now, 60s);
}

}  // namespace
}  // namespace tally
