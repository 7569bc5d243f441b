// The policies that keep page moves cheap, on bare numbers and on the simulated GPU.
#include "allocator/memory/move_budget.h"

#include <random>

#include "allocator/memory/patterns.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

constexpr Bytes kPeak = 10 * kGiB;

/// The largest miss that is spared its moves when exactly the peak is held.
Bytes margin_of(const MoveBudget& budget) {
  Bytes margin = 0;
  while (budget.spares_moves(margin + kMiB, kPeak)) margin += kMiB;
  return margin;
}

/// After a minute in which a miss came each 100 ms, and its moves took `cost`.
Bytes margin_after_a_minute_of(Nanos cost) {
  MoveBudget budget;
  for (Nanos now{}; now < 1min; now += 100ms) {
    budget.note_miss(now, kPeak);
    budget.note_moves(cost, 64 * kMiB, kPeak);
  }
  return margin_of(budget);
}

TEST(MoveBudget, OnlyMovesThatTakeLongWidenTheMargin) {
  EXPECT_EQ(margin_after_a_minute_of(200us), 51 * kMiB) << "half a percent of the peak";
  EXPECT_GT(margin_after_a_minute_of(2ms), kGiB);
}

TEST(MoveBudget, AReleaseEndsTheMargin) {
  MoveBudget budget;
  budget.note_miss(0s, kPeak);
  budget.note_moves(1s, kGiB, kPeak);
  EXPECT_GT(margin_of(budget), kPeak / 20);
  budget.note_release();
  budget.note_miss(1s, kPeak);
  EXPECT_EQ(margin_of(budget), 51 * kMiB);
}

TEST(MoveBudget, ForcedMovesAreReportedOnlyOnceTheyHaveCostSeconds) {
  MoveBudget budget;
  budget.note_miss(0s, kPeak);
  EXPECT_FALSE(budget.note_forced_moves(1s, kPeak));
  EXPECT_TRUE(budget.note_forced_moves(2s, kPeak));
}

TEST(GrowingBlocks, TakesSeveralNearMissesOfAboutOneSize) {
  GrowingBlocks growing;
  for (const Bytes mebibytes : {100, 101, 102}) {
    EXPECT_FALSE(growing.note_near_miss(mebibytes * kMiB));
  }
  EXPECT_TRUE(growing.note_near_miss(103 * kMiB));
  EXPECT_FALSE(growing.note_near_miss(200 * kMiB));
}

TEST(Accumulation, SetsMediumBlocksApartOnlyWhileLargeOnesPileUp) {
  Accumulation accumulation;
  Tally tally;
  const auto miss = [&](Bytes size) {
    const Zone zone = accumulation.note_miss(tally, size);
    tally.allocated_ever += size;
    return zone;
  };
  EXPECT_EQ(miss(64 * kMiB), Zone::kLarge);
  EXPECT_EQ(miss(3 * kMiB), Zone::kLarge);
  EXPECT_EQ(miss(kGiB), Zone::kLarge);
  EXPECT_EQ(miss(3 * kMiB), Zone::kMedium);
  EXPECT_EQ(miss(kMiB), Zone::kSmall);
  tally.freed_ever += kGiB;
  EXPECT_EQ(miss(3 * kMiB), Zone::kLarge);
}

class RecurringMoves : public OnSim {
 protected:
  /// Needs 2 GiB as small blocks, some of which stay, and then as large ones, once a second.
  /// Gives the driver's share of the time in the second half.
  double seesaw(int rounds) {
    std::mt19937_64 random(3);
    std::vector<Address> staying;
    Nanos at_half{};
    for (int round = 0; round < rounds; ++round) {
      if (round == rounds / 2) at_half = sim->meter().driver_time;
      std::vector<Address> going = std::exchange(staying, {});
      for (int i = 0; i < 128; ++i) {
        (random() % 16 == 0 ? staying : going).push_back(use((8 + random() % 16) * kMiB));
      }
      for (const Address block : going) allocator->deallocate(block);
      for (const Address block : {use(kGiB), use(kGiB)}) allocator->deallocate(block);
      sim->set_time(round * 1s);
    }
    return std::chrono::duration<double>(sim->meter().driver_time - at_half) / (rounds / 2 * 1s);
  }
};

TEST_F(RecurringMoves, DieDownWhereThereIsRoom) {
  EXPECT_LE(seesaw(200), 0.005);
}

TEST_F(RecurringMoves, GoOnWhereTheJobWouldNotFitOtherwiseAndTheUserIsToldOnce) {
  start("limit=2600MiB");
  testing::internal::CaptureStderr();
  EXPECT_GT(seesaw(200), 0.005);
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_THAT(said, testing::HasSubstr("fits only because pages keep being moved"));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
}

}  // namespace
}  // namespace tally::test
