// Releases by themselves, with no Allocator.
#include <gtest/gtest.h>

#include "allocator/device/releases.h"
#include "allocator/memory/segments.h"
#include "backends/sim/sim_backend.h"

namespace tally::test {
namespace {

int calls_until_due(MaintenanceSchedule& schedule) {
  int calls = 1;
  while (!schedule.count_call()) ++calls;
  schedule.restart();
  return calls;
}

TEST(Schedule, GoesByTheClockWhileAReleaseIsOwed) {
  SimBackend clock;
  MaintenanceSchedule schedule(clock);
  for (const int expected : {16, 1, 1}) {
    schedule.restart();
    schedule.watch_clock(clock.now());
    clock.sleep(std::chrono::seconds(1));
    EXPECT_EQ(calls_until_due(schedule), expected);
  }
  schedule.watch_clock(clock.now());
  EXPECT_EQ(calls_until_due(schedule), 64) << "no time has passed";
}

TEST(Schedule, RunsAtEachCallWhileMemoryIsLeavingAndBacksOffIfThatLasts) {
  SimBackend clock;
  MaintenanceSchedule schedule(clock);
  EXPECT_EQ(calls_until_due(schedule), 1);
  EXPECT_EQ(calls_until_due(schedule), 64);
  schedule.note_new_leaving();
  std::vector<int> gaps;
  for (int run = 0; run < 2000; ++run) {
    gaps.push_back(calls_until_due(schedule));
    schedule.note_still_leaving();
  }
  EXPECT_TRUE(std::ranges::is_sorted(gaps));
  EXPECT_EQ(gaps[16], 1);
  EXPECT_EQ(gaps.back(), 64);
}

class ReleaseStep : public testing::Test {
 protected:
  static constexpr Device kDevice{DeviceType::kCuda, 0};

  /// Leaves a segment in the cache, with work still queued on it.
  void use_and_free(Bytes size) TALLY_REQUIRES(device_lock) {
    StreamState& stream = streams.table.default_stream();
    FreeList& free_list = stream.free_lists()[band_of(size)];
    Range* const block = allocate_in_segment(memory, {{free_list, streams.graphs, size, 512}});
    memory.journal.count_allocation({free_list.band, size, size});
    sim.queue_work(0, Stream::kDefault);
    memory.journal.count_free({free_list.band, size, size});
    memory.heap.give(block, free_list, streams.table.stamp_free(stream));
  }

  void tune(const Tuning& tuning) TALLY_REQUIRES(device_lock) {
    memory.tuning = tuning;
    releases.follow_tuning();
  }

  /// Gives the release that it has reported, if any.
  std::optional<Release> step() TALLY_REQUIRES(device_lock) {
    releases.run_maintenance(streams.table.default_stream());
    return std::exchange(reported, {});
  }

  SimBackend sim{{}};
  Account account;
  std::atomic<std::uint64_t> last_pool = 0;
  std::optional<Release> reported;
  Memory memory{sim, kDevice, account, last_pool, [](Bytes, Nanos) {}};
  Streams streams{memory.driver, memory.heap, true};
  Reclaimer reclaimer{memory, streams};
  CacheOwner owner{[this](const Release& it) { reported = it; }, [] {}};
  Tenancy tenancy{memory, streams, reclaimer, owner};
  Releases releases{memory, streams, reclaimer, tenancy, owner};
};

TEST_F(ReleaseStep, RunsADueReleaseAndSaysWhatItReturned) {
  const DeviceLock lock(memory.driver.mutex);
  tune({.threshold = 100 * kMiB, .policy = ReleasePolicy::kStrict});
  use_and_free(64 * kMiB);
  EXPECT_FALSE(step());
  use_and_free(64 * kMiB);
  const std::optional<Release> release = step();
  ASSERT_TRUE(release);
  EXPECT_EQ(release->returned, 128 * kMiB);
  EXPECT_EQ(sim.meter().held, 0);
  EXPECT_FALSE(step());
}

TEST_F(ReleaseStep, ReturnsWhatIsOverTheCacheLimitOnceItsWorkHasEndedAndNeverWaits) {
  const DeviceLock lock(memory.driver.mutex);
  tune({.policy = ReleasePolicy::kAdaptive, .cache_limit = 0});
  use_and_free(64 * kMiB);
  step();
  EXPECT_EQ(sim.meter().held, 64 * kMiB);
  sim.finish_all();
  step();
  EXPECT_EQ(sim.meter().held, 0);
  EXPECT_EQ(sim.meter().waited, Nanos{});
}

}  // namespace
}  // namespace tally::test
