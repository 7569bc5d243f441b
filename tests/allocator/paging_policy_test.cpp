// The paging policy, on bare numbers and on the simulated GPU.
#include "allocator/memory/paging_policy.h"

#include <random>

#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

constexpr Bytes kPeak = 10 * kGiB;

constexpr Bytes kDevice80 = 80 * kGiB;

PagingPolicy at_its_peak() {
  PagingPolicy policy;
  policy.note_miss({.allocated = kPeak - kGiB}, kGiB, 0s);
  return policy;
}

/// The largest miss that is spared its moves when exactly the peak is held.
Bytes margin_of(const PagingPolicy& policy) {
  Bytes margin = 0;
  while (margin < kPeak && PagingPolicy(policy).spare_moves(margin + kMiB, kPeak)) margin += kMiB;
  return margin;
}

/// After a minute in which four pages moved each 100 ms.
Bytes margin_after_a_minute_at(Nanos price) {
  PagingPolicy policy;
  for (Nanos now{}; now < 1min; now += 100ms) {
    policy.note_miss({}, kPeak, now);
    policy.note_moves(price, 4, false);
  }
  return margin_of(policy);
}

TEST(PagingPolicy, OnlyMovesThatTakeLongWidenTheMargin) {
  EXPECT_EQ(margin_after_a_minute_at(50us), 51 * kMiB) << "half a percent of the peak";
  EXPECT_GT(margin_after_a_minute_at(1ms), kGiB);
}

TEST(PagingPolicy, OneCallThatIsHeldUpWidensNoMargin) {
  PagingPolicy policy = at_its_peak();
  policy.note_moves(5s, 1, false);
  policy.note_moves(66us, 1, false);
  EXPECT_EQ(margin_of(policy), 51 * kMiB);
}

TEST(PagingPolicy, AMarginIsUsedUpAndEndsWithItsDebt) {
  PagingPolicy policy = at_its_peak();
  policy.note_moves(66us, 1770, false);
  const Bytes wasteful = 2 * kPeak;
  EXPECT_TRUE(policy.spare_moves(600 * kMiB, wasteful));
  EXPECT_FALSE(policy.spare_moves(600 * kMiB, wasteful));
  policy.note_miss({}, kMiB, 1min);
  EXPECT_EQ(margin_of(policy), 51 * kMiB);
}

TEST(PagingPolicy, ForcedMovesAreReportedOnlyOnceTheyHaveCostSeconds) {
  PagingPolicy policy = at_its_peak();
  policy.note_moves(1ms, 1000, true);
  EXPECT_FALSE(policy.is_slowed_by_forced_moves());
  policy.note_moves(1ms, 2000, true);
  EXPECT_TRUE(policy.is_slowed_by_forced_moves());
}

TEST(PagingPolicy, PagesGrowWithTheTimeThatCreatingThemTakes) {
  PagingPolicy policy = at_its_peak();
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 8 * kMiB);
  policy.note_creation(51ms, kPeak);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 32 * kMiB);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, true), 8 * kMiB);
  EXPECT_EQ(policy.page_size(256 * kMiB, kDevice80, false), 4 * kMiB);
  policy.note_miss({}, kMiB, 1min);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 8 * kMiB);
}

TEST(PagingPolicy, PagesThatReplaceReturnedOnesAreHugeUnlessTheJobIsNearItsCeiling) {
  PagingPolicy policy = at_its_peak();
  policy.note_release(kGiB, kMiB);
  policy.note_return(1s);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 4 * kGiB);
  EXPECT_EQ(policy.page_size(kPeak, kPeak + kGiB, false), 64 * kMiB);
  EXPECT_EQ(policy.page_size(kPeak, kPeak + 64 * kMiB, false), 4 * kMiB);
  policy.note_release(kGiB, 300 * kMiB);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 8 * kMiB) << "or it leaves gaps";
}

TEST(PagingPolicy, AJobThatHasOnceFilledTheDeviceKeepsPagesOfTheUsualSize) {
  PagingPolicy policy;
  policy.note_miss({}, kDevice80, 0s);
  EXPECT_EQ(policy.page_size(kPeak, kDevice80, false), 8 * kMiB);
}

TEST(PagingPolicy, HeadroomTakesSeveralNearMissesOfAboutOneSize) {
  PagingPolicy policy = at_its_peak();
  const auto headroom = [&](Bytes mebibytes) {
    return policy.note_near_miss(mebibytes * kMiB, mebibytes * kMiB, kPeak, kDevice80).headroom;
  };
  for (const Bytes mebibytes : {100, 101, 102}) EXPECT_EQ(headroom(mebibytes), 0);
  EXPECT_EQ(headroom(103), 16 * 103 * kMiB);
  EXPECT_EQ(headroom(200), 0);
}

TEST(PagingPolicy, SetsMediumBlocksApartOnlyWhileLargeOnesPileUp) {
  PagingPolicy policy;
  Tally tally;
  const auto miss = [&](Bytes size) {
    const Zone zone = policy.note_miss(tally, size, 0s);
    tally.count_allocation(size, size);
    return zone;
  };
  EXPECT_EQ(miss(64 * kMiB), Zone::kLarge);
  EXPECT_EQ(miss(3 * kMiB), Zone::kLarge);
  EXPECT_EQ(miss(kGiB), Zone::kLarge);
  EXPECT_EQ(miss(3 * kMiB), Zone::kMedium);
  EXPECT_EQ(miss(kMiB), Zone::kSmall);
  tally.count_free(3 * kMiB, 3 * kMiB);
  EXPECT_EQ(miss(3 * kMiB), Zone::kMedium) << "a temporary has gone";
  tally.count_free(kGiB, kGiB);
  EXPECT_EQ(miss(kGiB), Zone::kLarge);
  EXPECT_EQ(miss(3 * kMiB), Zone::kLarge) << "the large block has only come back";
}

TEST(PagingPolicy, MediumBlocksSharePagesOnlyWhileReturnedOnesAreReplaced) {
  PagingPolicy policy = at_its_peak();
  policy.note_creation(1ms, kPeak);
  EXPECT_EQ(policy.least_page(3 * kMiB, kGiB), 0);
  policy.note_return(1ms);
  EXPECT_EQ(policy.least_page(3 * kMiB, kGiB), 16 * kMiB);
  EXPECT_EQ(policy.least_page(3 * kMiB, kPeak), 0);
  EXPECT_EQ(policy.least_page(12 * kMiB, kGiB), 0);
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
