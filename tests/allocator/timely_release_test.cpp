// An adaptive release comes by the clock, however few calls the job makes, and goes in slices.
#include <thread>

#include "backends/cpu/cpu_backend.h"
#include "tests/support/forked.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;

class TimelyRelease : public OnSim {
 protected:
  /// Crosses the threshold, and leaves 1 GiB live.
  void shrink() {
    use(kGiB);
    std::vector<Address> blocks(400);
    for (Address& block : blocks) block = use(100 * kMiB);
    for (const Address block : blocks) allocator->deallocate(block);
  }

  /// With headroom the timer would never sleep, as it goes on watching the device.
  void start_without_thread(const std::string& settings) {
    hosting.simulated = true;
    start(settings + ",headroom=0");
  }

  /// Does as the thread would, for a minute at most. Says whether the timer has gone to sleep.
  bool idle() {
    const Nanos end = sim->now() + 1min;
    while (sim->now() < end) {
      const std::optional<Nanos> delay = allocator->run_timer_step();
      if (!delay) return true;
      sim->set_time(sim->now() + *delay);
    }
    return false;
  }

  static constexpr Bytes kShrunk = kGiB + kGiB / 8;
};

TEST_F(TimelyRelease, BeginsWithinSecondsInAJobThatAllocatesOnceASecond) {
  shrink();
  const Bytes before = held();
  for (Nanos now{}; now < 25s; now += 1s) {
    sim->set_time(now);
    use_and_free(4 * kKiB);
  }
  EXPECT_LT(held(), before);
}

TEST_F(TimelyRelease, TakesAtMostFiveMillisecondsOfAnyCall) {
  start("mode=pages");
  use_and_free(4 * kKiB);
  shrink();
  Nanos longest{};
  const auto timed = [&](auto call) {
    const Nanos before = sim->meter().driver_time;
    call();
    longest = std::max(longest, sim->meter().driver_time - before);
  };
  for (Nanos now{}; now < 1min; now += 100ms) {
    sim->set_time(now);
    Address block = 0;
    timed([&] { block = allocator->allocate({4 * kKiB, kGpu}); });
    timed([&] { allocator->deallocate(block); });
  }
  EXPECT_LE(held(), kShrunk);
  EXPECT_LE(longest, 5ms);
}

TEST_F(TimelyRelease, TheTimerServesAnIdleJobWithoutWaitingAndThenSleeps) {
  start_without_thread("mode=pages,timer=on");
  EXPECT_EQ(allocator->run_timer_step(), std::nullopt);
  shrink();
  EXPECT_TRUE(idle());
  EXPECT_LE(held(), kShrunk);
  EXPECT_EQ(waited(), 0ns);
}

TEST_F(TimelyRelease, TheTimerRunsOnlyWhereItIsAllowedOrSwitchedOn) {
  for (const auto& [setting, allowed, runs] : {std::tuple("timer=auto", false, false),
                                               {"timer=auto", true, true},
                                               {"timer=off", true, false}}) {
    start_without_thread(setting);
    if (allowed) allocator->configuration.allow_timer(kGpu.type);
    shrink();
    EXPECT_TRUE(idle());
    EXPECT_EQ(held() <= kShrunk, runs) << setting;
  }
}

TEST_F(TimelyRelease, TheTimerChangesNoFigureUntilAReviewIsDue) {
  start_without_thread("timer=on");
  use_and_free(kMiB);
  allocator->release();
  for (int calls = 0; calls < 64; ++calls) use_and_free(16 * kMiB);
  const Address block = use(kMiB);
  allocator->record_stream(block, kSide);
  sim->queue_work(0, kSide);
  allocator->deallocate(block);
  sim->finish_all();
  const Tally before = tally();
  ASSERT_EQ(before.pending, kMiB);
  for (int step = 0; step < 4; ++step) EXPECT_TRUE(allocator->run_timer_step());
  EXPECT_EQ(tally(), before);
}

TEST_F(TimelyRelease, TheTimerWaitsForACaptureToEnd) {
  start_without_thread("timer=on");
  shrink();
  const Bytes before = held();
  allocator->device(kGpu).captures.begin(kSide);
  EXPECT_FALSE(idle());
  EXPECT_EQ(held(), before);
  allocator->device(kGpu).captures.end(kSide);
  EXPECT_TRUE(idle());
  EXPECT_LE(held(), kShrunk);
}

TEST_F(TimelyRelease, TheTimersThreadStartsByItself) {
  start("timer=on");
  shrink();
  for (int round = 0; round < 6000 && held() > kShrunk; ++round) {
    std::this_thread::sleep_for(50ms);
    sim->set_time(round * 10s);
  }
  EXPECT_LE(held(), kShrunk);
}

TEST(HostCache, GoesBackByDefaultOnceTheJobHasShrunk) {
  const auto host = std::make_shared<SimBackend>(SimOptions{.type = DeviceType::kCpu});
  Allocator allocator(host, Settings{});
  allocator.deallocate(allocator.allocate({kGiB, kHost}));
  for (Nanos now{}; now < 1min; now += 1s) {
    host->set_time(now);
    allocator.deallocate(allocator.allocate({kKiB, kHost}));
  }
  EXPECT_LE(host->meter().held, 8 * kMiB);
}

TEST(HostCache, AForkedChildKeepsTheLiveBlocksAndNoneOfTheIdleMemory) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    Allocator allocator(make_cpu_backend(), Settings{}.with(mode));
    const auto reserved = [&] { return allocator.ledger.snapshot().sum().reserved; };
    auto* const live = reinterpret_cast<char*>(allocator.allocate({16 * kMiB, kHost}));
    *live = 7;
    allocator.deallocate(allocator.allocate({64 * kMiB, kHost}));
    EXPECT_TRUE(holds_in_child([&] { return reserved() == 16 * kMiB && *live == 7; })) << mode;
    EXPECT_EQ(reserved(), 80 * kMiB);
    allocator.deallocate(reinterpret_cast<Address>(live));
  }
}

}  // namespace
}  // namespace tally::test
