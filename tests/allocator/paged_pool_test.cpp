// Private pools on pages, and those that give their idle memory back.
#include <functional>
#include <utility>

#include "allocator/checkpoint.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

class PagedPools : public OnSim {
 protected:
  PoolId shrinking_pool() {
    const PoolId pool = allocator->device(kGpu).pools.create();
    allocator->device(kGpu).pools.set_option(pool, &PoolOptions::shrinks, true);
    return pool;
  }

  template <typename Body>
  void capture(Body body) {
    allocator->device(kGpu).captures.begin(kSide);
    sim->set_capturing(0, kSide, true);
    body();
    sim->set_capturing(0, kSide, false);
    allocator->device(kGpu).captures.end(kSide);
  }
};

TEST_F(PagedPools, GrowInPlaceAndNeverMoveAPage) {
  const PoolId pool = allocator->device(kGpu).pools.create();
  use_and_free(kGiB);
  for (Bytes size = 4 * kMiB; size <= 128 * kMiB; size += 4 * kMiB) {
    for (const Address block : {use(size, kSide, pool), use(4 * size, kSide, pool)}) {
      allocator->deallocate(block);
    }
  }
  allocator->release();
  EXPECT_EQ(held(), 640 * kMiB);
  use(2 * kGiB);
  EXPECT_EQ(tally().pages_moved, 0);
}

TEST_F(PagedPools, APlainOneShrinksAtAReleaseAndBeforeARequestFails) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(mode, {.memory = kGiB});
    const PoolId pool = shrinking_pool();
    use(64 * kMiB, kSide, pool);
    use_and_free(512 * kMiB, kSide, pool);
    allocator->release();
    EXPECT_EQ(held(), 64 * kMiB) << mode;
    use_and_free(512 * kMiB, kSide, pool);
    EXPECT_NO_THROW(use(900 * kMiB)) << mode;
  }
}

TEST_F(PagedPools, OneThatAGraphOrACheckpointMayReferToStopsShrinking) {
  for (const char* mode : {"mode=pages", "mode=segments"}) {
    start(mode);
    const PoolId captured_in = shrinking_pool();
    const PoolId live_in_capture = shrinking_pool();
    const PoolId saved = shrinking_pool();
    const PoolId empty_in_capture = shrinking_pool();
    const Address input = use(32 * kMiB, kThird, live_in_capture);
    use_and_free(16 * kMiB, kThird, empty_in_capture);
    capture([&] {
      allocator->deallocate(allocator->allocate({64 * kMiB, kGpu, kSide, 0, captured_in}));
    });
    allocator->deallocate(input);
    const Address block = use(128 * kMiB, kThird, saved);
    take_checkpoint(*allocator, kGpu, saved);
    allocator->deallocate(block);
    allocator->release();
    EXPECT_EQ(held(), (64 + 32 + 128) * kMiB) << mode;
  }
}

// A stream that may have been destroyed cannot be asked, so other threads give up on its capture
// when memory is short, or after some seconds. `on_miss` stands for such a thread.
TEST_F(PagedPools, OneStopsShrinkingEvenIfTheCaptureIsTakenForEndedDuringItsMiss) {
  static std::function<void()> meanwhile;
  const std::function<void()> run_short = [this] { use_and_free(800 * kMiB); };
  const std::function<void()> time_out = [this] {
    sim->sleep(std::chrono::seconds(6));
    allocator->release();
  };
  for (const auto& [mode, other_thread] : {std::pair("mode=pages", run_short),
                                           {"mode=pages", time_out},
                                           {"mode=segments", time_out}}) {
    start(mode, {.memory = kGiB});
    use_and_free(512 * kMiB, kThird, shrinking_pool());
    meanwhile = other_thread;
    Request request{64 * kMiB, kGpu, kSide, 0, shrinking_pool()};
    request.on_miss = [] { meanwhile(); };
    sim->set_capturing(0, kSide, true);
    const Address block = allocator->allocate(request);
    sim->set_capturing(0, kSide, false);
    allocator->deallocate(block);
    allocator->release();
    EXPECT_EQ(held(), 64 * kMiB) << mode;
  }
}

TEST_F(PagedPools, ADroppedOneWhoseGraphMayStillRunGoesOnlyAfterAWaitForTheDevice) {
  for (const bool outlasts_launches : {false, true}) {
    start("");
    const PoolId pool = allocator->device(kGpu).pools.create();
    allocator->device(kGpu).pools.set_option(pool, &PoolOptions::outlasts_launches,
                                             outlasts_launches);
    use_and_free(64 * kMiB, kSide, pool);
    sim->finish_all();
    sim->queue_work(0, kThird);  // a replay, on a stream that the allocator has never seen
    allocator->device(kGpu).pools.release(pool);
    for (int call = 0; call < 100; ++call) allocator->deallocate(allocator->allocate({1, kGpu}));
    EXPECT_EQ(held(), (outlasts_launches ? 2 : 66) * kMiB);
    EXPECT_EQ(waited(), Nanos{});
    if (outlasts_launches) continue;

    allocator->release();
    EXPECT_EQ(held(), 0);
    EXPECT_GT(waited(), Nanos{});
  }
}

TEST_F(PagedPools, ThousandsOfThemFitInTheAddressSpaceAndLeaveNothingBehind) {
  std::vector<PoolId> pools(2000);
  for (PoolId& pool : pools)
    use_and_free(2 * kMiB, kSide, pool = allocator->device(kGpu).pools.create());
  EXPECT_LT(use(kMiB), 32 * kTiB) << "the simulator hands addresses out in rising order";
  for (const PoolId pool : pools) allocator->device(kGpu).pools.release(pool);
  allocator->release();
  EXPECT_EQ(held(), 2 * kMiB);
  EXPECT_EQ(calls(Call::kReserve), calls(Call::kUnreserve) + 1);
}

}  // namespace
}  // namespace tally::test
