// Private pools on pages, and those that give their idle memory back.
#include "allocator/checkpoint.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

class PagedPools : public OnSim {
 protected:
  PoolId shrinking_pool() {
    const PoolId pool = allocator->create_pool(kGpu);
    allocator->set_pool_option(kGpu, pool, PoolOption::kShrinks, true);
    return pool;
  }

  template <typename Body>
  void capture(Body body) {
    allocator->begin_capture(kGpu, kSide);
    sim->set_capturing(0, kSide, true);
    body();
    sim->set_capturing(0, kSide, false);
    allocator->end_capture(kGpu, kSide);
  }
};

TEST_F(PagedPools, GrowInPlaceAndNeverMoveAPage) {
  const PoolId pool = allocator->create_pool(kGpu);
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

TEST_F(PagedPools, ADroppedOneWhoseGraphMayStillRunGoesOnlyAfterAWaitForTheDevice) {
  for (const bool outlasts_launches : {false, true}) {
    start("");
    const PoolId pool = allocator->create_pool(kGpu);
    allocator->set_pool_option(kGpu, pool, PoolOption::kOutlastsLaunches, outlasts_launches);
    use_and_free(64 * kMiB, kSide, pool);
    sim->finish_all();
    sim->queue_work(0, kThird);  // a replay, on a stream that the allocator has never seen
    allocator->release_pool(kGpu, pool);
    for (int call = 0; call < 100; ++call) allocator->deallocate(allocator->allocate({1, kGpu}));
    EXPECT_EQ(held(), 2 * kMiB);
    EXPECT_EQ(waited() > Nanos{}, !outlasts_launches);
  }
}

TEST_F(PagedPools, ThousandsOfThemFitInTheAddressSpaceAndLeaveNothingBehind) {
  std::vector<PoolId> pools(2000);
  for (PoolId& pool : pools) use_and_free(2 * kMiB, kSide, pool = allocator->create_pool(kGpu));
  EXPECT_LT(use(kMiB), 32 * kTiB) << "the simulator hands addresses out in rising order";
  for (const PoolId pool : pools) allocator->release_pool(kGpu, pool);
  allocator->release();
  EXPECT_EQ(held(), 2 * kMiB);
  EXPECT_EQ(calls(Call::kReserve), calls(Call::kUnreserve) + 1);
}

}  // namespace
}  // namespace tally::test
