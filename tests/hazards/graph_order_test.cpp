// Reuse, inside a capture, of a block that two of its streams have used.
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

class ReuseInGraph : public OnCuda {
 protected:
  static void order(Stream later, Stream earlier) {
    CUevent event = nullptr;
    ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    ok(cuEventRecord(event, cu(earlier)));
    ok(cuStreamWaitEvent(cu(later), event, 0));
    ok(cuEventDestroy(event));
  }

  /// Whether the block is used again before the streams have joined, and whether it is after.
  std::pair<bool, bool> reuses(bool allowed) {
    start("streams=durable");
    allocator->configuration.set_reuse_in_graphs(allowed);
    const Stream main = new_stream();
    const Stream side = new_stream();
    const PoolId pool = allocator->device(kCuda0).pools.create();
    const auto use_on_main = [&] {
      const Address block = allocator->allocate({16 * kMiB, kCuda0, main, 0, pool});
      stand_in::launch_touch(cu(main), block, 16 * kMiB);
      return block;
    };
    allocator->device(kCuda0).captures.begin(main);
    ok(cuStreamBeginCapture(cu(main), CU_STREAM_CAPTURE_MODE_GLOBAL));
    const Address shared = use_on_main();
    order(side, main);
    stand_in::launch_touch(cu(side), shared, 16 * kMiB);
    allocator->record_stream(shared, side);
    allocator->deallocate(shared, main);
    const bool before = use_on_main() == shared;
    // The join is then a node with more dependencies than one call to the driver is given room for.
    const Address scratch = use_on_main();
    std::vector<Stream> others;
    for (int i = 0; i < 12; ++i) {
      const Stream other = new_stream();
      order(other, main);
      stand_in::launch_read(cu(other), scratch, kKiB);
      others.push_back(other);
    }
    for (const Stream other : others) order(main, other);
    order(main, side);
    stand_in::launch_touch(cu(main), scratch, kKiB);
    const bool after = use_on_main() == shared;
    CUgraph graph = nullptr;
    ok(cuStreamEndCapture(cu(main), &graph));
    ok(cuGraphDestroy(graph));
    allocator->device(kCuda0).captures.end(main);
    return {before, after};
  }
};

// H39
TEST_P(ReuseInGraph, ComesOnlyAfterTheStreamsHaveJoinedAndOnlyIfAskedFor) {
  EXPECT_EQ(reuses(true), std::pair(false, true));
  EXPECT_EQ(reuses(false), std::pair(false, false));
}

TALLY_IN_EACH_MODE(ReuseInGraph);

}  // namespace
}  // namespace tally::test
