// reclaim/ as a timer would drive it: with no Allocator, no calls and no caller's stream.
#include <gtest/gtest.h>

#include "allocator/reclaim/releases.h"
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

TEST(Schedule, RunsAtEachCallWhileMemoryDrainsAndBacksOffIfThatLasts) {
  SimBackend clock;
  MaintenanceSchedule schedule(clock);
  EXPECT_EQ(calls_until_due(schedule), 1);
  EXPECT_EQ(calls_until_due(schedule), 64);
  schedule.note_new_draining();
  std::vector<int> gaps;
  for (int run = 0; run < 2000; ++run) {
    gaps.push_back(calls_until_due(schedule));
    schedule.note_still_draining();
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
    StreamState& stream = streams.default_stream();
    FreeList& free_list = pools.free_list_for(stream, band_of(size), PoolId::kNone);
    Range* const block = segments.allocate({free_list, graph_memory, size, 512});
    journal.count_allocation({free_list.band, size, size});
    sim.queue_work(0, Stream::kDefault);
    journal.count_free({free_list.band, size, size});
    heap.give(block, free_list, streams.stamp_free(stream));
  }

  SimBackend sim{{}};
  Account account;
  DeviceMutex mutex{account.mutex};
  MappingMutex mapping{mutex};
  MaintenanceSchedule schedule{sim};
  Journal journal{kDevice, account};
  Heap heap{journal};
  StreamTable streams{sim, 0, true};
  Captures captures{sim, mutex, streams};
  GraphMemory graph_memory{*sim.gate(), 0};
  Fences fences{sim, mutex, streams, captures};
  PendingBlocks pending{sim, heap, journal, streams, captures, fences};
  IdleStreams idle{heap, graph_memory, streams, fences};
  Budget budget{sim, journal, 16 * kGiB, [](Bytes, Nanos) {}};
  std::atomic<std::uint64_t> last_pool = 0;
  Pools pools{kDevice, mutex, journal, last_pool};
  Pager pager{sim, 0, mutex, heap, journal, budget, pools, streams, fences};
  Segments segments{sim, kDevice, mutex, heap, journal.tally(), budget, pools, fences};
  Reclaimer reclaimer{sim,    mutex,   mapping, heap,  graph_memory, streams,  journal, captures,
                      fences, pending, idle,    pools, pager,        segments, schedule};
  Releases releases{kDevice, sim, mapping, journal, captures, fences, reclaimer, schedule};
};

TEST_F(ReleaseStep, RunsADueReleaseAndSaysWhatItReturned) {
  const DeviceLock lock(mutex);
  releases.configure(100 * kMiB, ReleasePolicy::kStrict, kUnlimited);
  use_and_free(64 * kMiB);
  EXPECT_FALSE(releases.step(sim.now()));
  use_and_free(64 * kMiB);
  const std::optional<Release> release = releases.step(sim.now());
  ASSERT_TRUE(release);
  EXPECT_EQ(release->returned, 128 * kMiB);
  EXPECT_EQ(sim.meter().held, 0);
  EXPECT_FALSE(releases.step(sim.now()));
}

TEST_F(ReleaseStep, ReturnsWhatIsOverTheCacheLimitOnceItsWorkHasEndedAndNeverWaits) {
  const DeviceLock lock(mutex);
  releases.configure(0, ReleasePolicy::kAdaptive, 0);
  use_and_free(64 * kMiB);
  releases.step(sim.now());
  EXPECT_EQ(sim.meter().held, 64 * kMiB);
  sim.finish_all();
  releases.step(sim.now());
  EXPECT_EQ(sim.meter().held, 0);
  EXPECT_EQ(sim.meter().waited, Nanos{});
}

}  // namespace
}  // namespace tally::test
