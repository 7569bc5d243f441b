// H29 and H32 in docs/testing.md: memory that a graph uses although no pool of the program's has
// it.
#include "tests/support/cuda_fixture.h"

namespace tally::test {
namespace {

class KeptForGraphs : public OnCuda {
 protected:
  /// Captures `work` as a library does, with no word to the allocator.
  template <typename Work>
  static CUgraphExec capture(Stream stream, Work work) {
    CUgraph graph = nullptr;
    CUgraphExec runnable = nullptr;
    ok(cuStreamBeginCapture(cu(stream), CU_STREAM_CAPTURE_MODE_GLOBAL));
    work();
    ok(cuStreamEndCapture(cu(stream), &graph));
    ok(cuGraphInstantiateWithFlags(&runnable, graph, 0));
    ok(cuGraphDestroy(graph));
    return runnable;
  }

  /// An announced graph, which lives as long as `life`, fills a block that is then freed.
  Address free_a_workspace(Stream stream) {
    const Address workspace = allocator->allocate({kBlock, kCuda0, stream});
    neighbour = allocator->allocate({kBlock, kCuda0, stream});
    allocator->device(kCuda0).captures.begin(stream, life);
    graph = capture(stream, [&] { stand_in::launch_fill(cu(stream), workspace, kBlock, 0xEE); });
    allocator->device(kCuda0).captures.end(stream);
    allocator->deallocate(workspace);
    return workspace;
  }

  /// New blocks on `stream` keep their contents through a replay.
  void expect_replay_spares(Stream stream, Bytes size) {
    std::vector<Address> blocks;
    for (int i = 0; i < 3; ++i) {
      stand_in::finish_all();
      blocks.push_back(allocator->allocate({size, kCuda0, stream}));
      stand_in::launch_fill(cu(stream), blocks.back(), size, 1);
    }
    ok(cuGraphLaunch(graph, cu(stream)));
    for (const Address block : blocks) stand_in::launch_check(cu(stream), block, size, 1);
    stand_in::finish_all();
    for (const Address block : blocks) allocator->deallocate(block);
  }

  void drop_graph() {
    ok(cuGraphExecDestroy(graph));
    life.reset();
  }

  std::shared_ptr<int> life = std::make_shared<int>();
  CUgraphExec graph = nullptr;
  Address neighbour = 0;
};

TEST_P(KeptForGraphs, AFreedBlockNeitherChangesStreamsNorMoves) {
  start();
  const Stream side = new_stream();
  const Address workspace = free_a_workspace(side);
  expect_replay_spares(Stream::kDefault, kBlock);
  expect_replay_spares(side, 2 * kBlock);
  EXPECT_TRUE(stand_in::can_access(0, workspace, kBlock));
  drop_graph();
}

TEST_P(KeptForGraphs, ItWaitsForAReplayThatOutlastsItsGraph) {
  start("streams=durable");
  const Stream side = new_stream();
  const Address workspace = free_a_workspace(side);
  // The free is long past when the last replay is queued.
  for (int round = 0; round < 2; ++round) {
    allocator->allocate({2 * kBlock, kCuda0});
    stand_in::finish_all();
  }
  ok(cuGraphLaunch(graph, cu(side)));
  drop_graph();
  const Address next = allocator->allocate({kBlock, kCuda0});
  stand_in::launch_touch(nullptr, next, kBlock);
  EXPECT_NE(next, workspace);
}

TEST_P(KeptForGraphs, NoSettingGivesItBackUntilTheGraphHasGone) {
  for (const char* settings : {"release_threshold=1MiB", "cache_limit=0"}) {
    life = std::make_shared<int>();
    start(settings);
    const Address workspace = free_a_workspace(new_stream());
    for (int call = 0; call < 100; ++call)
      allocator->deallocate(allocator->allocate({kMiB, kCuda0}));
    EXPECT_TRUE(stand_in::can_access(0, workspace, kBlock));

    drop_graph();
    allocator->deallocate(neighbour);
    for (int call = 0; call < 100; ++call)
      allocator->deallocate(allocator->allocate({kMiB, kCuda0}));
    EXPECT_FALSE(stand_in::can_access(0, workspace, kBlock));
  }
}

TEST_P(KeptForGraphs, ARequestOrAShortageTakesIt) {
  for (const bool asked : {false, true}) {
    start("", {.memory = 3 * kBlock});
    const Address workspace = free_a_workspace(new_stream());
    ok(cuGraphExecDestroy(graph));  // which the allocator does not know
    if (asked) allocator->release();
    EXPECT_EQ(stand_in::can_access(0, workspace, kBlock), !asked);
    EXPECT_NE(use(2 * kBlock), 0);
  }
}

TEST_P(KeptForGraphs, CacheThatWasIdleBeforeTheCaptureIsNotKept) {
  start();
  const Stream side = new_stream();
  const Address idle = allocator->allocate({kBlock, kCuda0, side});
  use(kBlock, side);
  allocator->deallocate(idle);
  allocator->device(kCuda0).captures.begin(side, life);
  allocator->device(kCuda0).captures.end(side);
  stand_in::finish_all();
  const Bytes held = stand_in::held_bytes(0);
  use(kBlock);
  EXPECT_EQ(stand_in::held_bytes(0), held);
}

TEST_P(KeptForGraphs, SoIsADroppedPoolThatAnotherGraphMayHaveUsed) {
  start("cache_limit=0");
  const Stream side = new_stream();
  const PoolId pool = allocator->device(kCuda0).pools.create();
  allocator->device(kCuda0).pools.set_option(pool, &PoolOptions::outlasts_launches, true);
  const Address output = allocator->allocate({kBlock, kCuda0, side, 0, pool});
  allocator->deallocate(output);
  allocator->device(kCuda0).captures.begin(side, life);
  graph = capture(side, [&] { stand_in::launch_read(cu(side), output, kBlock); });
  allocator->device(kCuda0).captures.end(side);
  allocator->device(kCuda0).pools.release(pool);
  expect_replay_spares(side, kBlock);
  drop_graph();
}

TEST_P(KeptForGraphs, ALibrarysCaptureIsServedAndItsMemoryStaysItsOwn) {
  start();
  const Stream stream = new_stream();
  graph = capture(stream, [&] {
    for (int layer = 0; layer < 10; ++layer) {
      const Address scratch = allocator->allocate({kBlock, kCuda0, stream});
      stand_in::launch_fill(cu(stream), scratch, kBlock, 0xEE);
      allocator->deallocate(scratch, stream);
    }
  });
  EXPECT_EQ(stand_in::held_bytes(0), kBlock);
  expect_replay_spares(stream, kBlock);
  allocator->release();
  expect_replay_spares(stream, kBlock);

  drop_graph();
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(KeptForGraphs, ALibraryThatCapturesAgainAndAgainNeedsNoMoreMemory) {
  start();
  const Stream stream = new_stream();
  for (int round = 0; round < 20; ++round) {
    graph = capture(stream, [&] { use_and_free(kBlock, stream); });
    ok(cuGraphLaunch(graph, cu(stream)));
    ok(cuGraphExecDestroy(graph));
    // The launch keeps its graph's memory, so the round after it cannot have that.
    if (round > 0) stand_in::finish_all();
  }
  EXPECT_EQ(tally().peak_reserved, 2 * kBlock);
}

TEST_P(KeptForGraphs, ALibrarysCaptureFitsInWhatItsStreamHasCached) {
  start("", {.memory = kBlock});
  const Stream stream = new_stream();
  const Address cached = use_and_free(kBlock, stream);
  graph = capture(stream, [&] { EXPECT_EQ(use_and_free(kBlock, stream), cached); });
  drop_graph();
}

TEST_P(KeptForGraphs, TheBodyOfAConditionalNodeLivesAsLongAsTheGraphAroundIt) {
  start();
  const Stream outer = new_stream();
  const Stream body = new_stream();
  allocator->device(kCuda0).captures.begin(outer, life);
  Address scratch = 0;
  ok(cuGraphExecDestroy(capture(body, [&] { scratch = use_and_free(kBlock, body); })));
  allocator->device(kCuda0).captures.end(outer);
  use_and_free(512, body);
  allocator->release();
  EXPECT_TRUE(stand_in::can_access(0, scratch, kBlock));
  life.reset();
  allocator->release();
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TALLY_IN_EACH_MODE(KeptForGraphs);

}  // namespace
}  // namespace tally::test
