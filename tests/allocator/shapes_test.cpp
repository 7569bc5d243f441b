// Where blocks go, and what that costs, in jobs of shapes that invite waste.
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;
class Shapes : public OnSim {
 protected:
  /// Loads weights that each have a neighbour. The weights then leave, and the cache is emptied.
  void offload(int count, Bytes weight, Bytes neighbour) {
    std::vector<Address> weights;
    for (int i = 0; i < count; ++i) {
      weights.push_back(use(weight));
      use(neighbour);
    }
    for (const Address it : weights) allocator->deallocate(it);
    allocator->release();
  }
};

TEST_F(Shapes, SmallNeighboursDoNotPinThePagesOfWeightsThatLeave) {
  for (const Bytes neighbour : {600 * kKiB, 1200 * kKiB, 3 * kMiB + 512, 7 * kMiB}) {
    start("");
    offload(1000, 32 * kMiB, neighbour);
    // Only the first few, from before the pattern shows, may each pin pages.
    EXPECT_LE(held(), 1000 * neighbour + 128 * kMiB) << neighbour;
  }
}

TEST_F(Shapes, NorDoesALargeNeighbourOfLargerWeightsPinTheirPages) {
  use(8 * kGiB);
  constexpr Bytes kNeighbour = 24 * kMiB + 300 * kKiB;
  offload(200, 128 * kMiB, kNeighbour);
  EXPECT_LE(held(), 8 * kGiB + 200 * kNeighbour + 128 * kMiB);
}

TEST_F(Shapes, ANeighbourNearlyAsLargeAsTheWeightsPinsOnlyTheSmallestPages) {
  use(8 * kGiB);
  constexpr Bytes kNeighbour = 12 * kMiB + 300 * kKiB;
  offload(200, 22 * kMiB, kNeighbour);
  EXPECT_LE(held(), 8 * kGiB + 200 * (kNeighbour + 5 * kMiB / 2));
}

TEST_F(Shapes, ACacheThatGrowsByConcatenationMovesFewPages) {
  for (const Bytes growth : {16 * kKiB, 128 * kKiB}) {
    start("");
    use(8 * kGiB);
    std::vector<Address> caches(32);
    for (Address& cache : caches) cache = use(512 * growth);
    constexpr int kTokens = 1000;
    for (int token = 1; token <= kTokens; ++token) {
      sim->set_time(token * 25ms);
      for (Address& it : caches)
        allocator->deallocate(std::exchange(it, use((512 + token) * growth)));
    }
    const Nanos allowed = 25ms * (tally().peak_allocated / kGiB) + kTokens * 25ms / 200;
    EXPECT_LE(sim->meter().driver_time, allowed) << growth;
    EXPECT_LE(held(), tally().peak_allocated * 11 / 10) << growth;
  }
}

TEST_F(Shapes, PinnedBuffersOfRisingSizeHoldLessThanTwiceTheirPowerOfTwo) {
  for (Bytes size = 4 * kMiB; size <= 200 * kMiB; size += 4 * kMiB) {
    allocator->deallocate(allocator->allocate({size, kPinnedHost}));
    sim->finish_all();
  }
  EXPECT_LT(tally().peak_reserved, 512 * kMiB);
}

TEST_F(Shapes, ALoneLargePinnedBufferIsNotRoundedUp) {
  allocator->allocate({600 * kMiB, kPinnedHost});
  EXPECT_EQ(tally().reserved, 600 * kMiB);
}

TEST_F(Shapes, AMissAsksTheDriverAboutNoMoreStreamsAsTheyMultiply) {
  const auto calls_for_each_miss = [this](std::uint64_t streams) {
    start("");
    for (std::uint64_t it = 1; it <= streams; ++it) {
      use(kKiB, Stream{it});
      use_and_free(4 * kMiB, Stream{it});
    }
    return (calls(Call::kEventQuery) + calls(Call::kEventRecord) + calls(Call::kStreamQuery)) /
           streams;
  };
  EXPECT_LE(calls_for_each_miss(2000), 2 * calls_for_each_miss(200));
}

TEST_F(Shapes, AnInnerPointerFindsItsBlockAfterItsNeighboursHaveChanged) {
  std::vector<Address> blocks(500);
  for (Address& block : blocks) block = use(2 * kKiB);
  for (int round = 0; round < 3; ++round) {
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const Bytes pending = tally().pending;
      allocator->record_stream(blocks[i] + 700, kSide);
      sim->queue_work(0, kSide);
      allocator->deallocate(blocks[i]);
      ASSERT_GT(tally().pending, pending) << i;
      blocks[i] = use((1 + (i + static_cast<std::size_t>(round)) % 3) * kKiB);
    }
    allocator->release();
  }
}

TEST_F(OnSim, AStreamForEachRequestHoldsLittleMoreThanOneBuffer) {
  for (const char* const settings : {"streams=durable", "streams=transient"}) {
    start(settings);
    for (std::uintptr_t stream = 1; stream <= 600; ++stream) {
      use_and_free(64 * kMiB, Stream{stream});
      sim->finish_all();
    }
    EXPECT_LE(sim->meter().peak_held, 140 * kMiB) << settings;
  }
}

}  // namespace
}  // namespace tally::test
