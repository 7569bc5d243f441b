// Headroom for the GPU's other users, and integrated GPUs.
#include "allocator/pausing.h"
#include "tests/support/errors.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

class AmongOthers : public OnSim {
 protected:
  /// Takes nearly all the device, frees it, and goes on with small calls.
  void peak() {
    std::vector<Address> blocks(63);
    for (Address& it : blocks) it = use(128 * kMiB);
    for (const Address it : blocks) allocator->deallocate(it);
    go_on();
  }

  void go_on() {
    for (int call = 0; call < 300; ++call) {
      use_and_free(512);
      sim->finish_all();
    }
  }

  const SimOptions small_{.memory = 8 * kGiB};
};

TEST_F(AmongOthers, JustEnoughGoesBackAndNothingWaits) {
  start("headroom=1GiB", small_);
  peak();
  sim->set_time(10s);
  go_on();
  EXPECT_GE(sim->free_memory(0), kGiB);
  EXPECT_LE(sim->free_memory(0), kGiB + 256 * kMiB);
  EXPECT_EQ(waited(), 0ns);
}

TEST_F(AmongOthers, SegmentsStay) {
  start("mode=segments,headroom=1GiB", small_);
  peak();
  EXPECT_EQ(tally().returned_ever, 0);
}

TEST_F(AmongOthers, AJobThatNeedsItAllAtEachStepSoonStopsGiving) {
  start("headroom=1GiB", small_);
  for (int step = 0; step < 100; ++step) {
    sim->set_time(step * 100ms);
    peak();
  }
  EXPECT_LE(tally().returned_ever, 5 * kGiB);
}

TEST_F(AmongOthers, AnIntegratedGpuHasOnlyWhatTheHostCanSpare) {
  start("overflow=1GiB", {.memory = 64 * kGiB, .host_memory = 4 * kGiB, .integrated = true});
  use(2 * kGiB);
  EXPECT_THAT([&] { use(2 * kGiB); }, fails_with(Errc::kOutOfMemory, "host's memory"));
  EXPECT_GT(sim->available_on_host(), kGiB);
}

TEST_F(AmongOthers, APauseThatKeepsTheContentsSaysThatItFreesNothingOnAnIntegratedGpu) {
  start("", {.memory = 64 * kGiB, .host_memory = 4 * kGiB, .integrated = true});
  use(256 * kMiB);
  PauseTarget everything;
  everything.all = true;
  EXPECT_THAT(pause(*allocator, everything, Keeping(true)).warning,
              testing::HasSubstr("host's memory"));
  resume(*allocator, everything);
}

}  // namespace
}  // namespace tally::test
