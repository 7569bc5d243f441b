// Regions and pauses, on a simulated GPU and for real on the host.
#include <algorithm>
#include <cstring>
#include <random>

#include "allocator/pausing.h"
#include "backends/cpu/cpu_backend.h"
#include "tests/support/sim_fixture.h"

namespace tally::test {
namespace {

using testing::HasSubstr;

const std::string kWeights = "weights";
const std::string kCache = "cache";

class Pause : public OnSim {
 protected:
  Address in(Region region, Bytes size, PoolId pool = PoolId::kNone) {
    return allocator->allocate({.size = size, .device = kGpu, .pool = pool, .region = region});
  }
  Place place_of(Address block) { return allocator->locate(block)->block.place; }
};

TEST_F(Pause, ReturnsAllOfARegionThoughItsBlocksCameBetweenOthers) {
  const std::array<Region, 3> regions{&kWeights, &kCache, nullptr};
  std::array<Bytes, 3> live{};
  std::mt19937 random(1);
  for (std::size_t i = 0; i < 900; ++i) {
    const Bytes size = round_up(1 + random() % (Bytes{1} << (10 + random() % 17)), 512);
    const Address block = in(regions[i % 3], size);
    if (random() % 4 == 0) {
      allocator->deallocate(block);
    } else {
      live[i % 3] += size;
    }
  }
  allocator->release();
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Bytes before = held();
    EXPECT_EQ(pause(*allocator, regions[i], true).moved, live[i]);
    EXPECT_GE(before - held(), live[i]);
    EXPECT_LE(before - held(), live[i] + live[i] / 20) << "a region is as compact as any memory";
    allocator->validate();
  }
  EXPECT_EQ(held(), 0);
  EXPECT_EQ(tally().paused, tally().allocated);
  EXPECT_EQ(resume(*allocator, nullptr), tally().allocated);
  EXPECT_EQ(tally().paused, 0);
}

TEST_F(Pause, RepeatedCallsMoveOnlyWhatIsNew) {
  const Address first = in(&kWeights, 3 * kMiB);
  pause(*allocator, &kWeights, true);
  EXPECT_EQ(pause(*allocator, &kWeights, false).moved, 0);
  EXPECT_EQ(sim->meter().count(Call::kMalloc), 1);
  EXPECT_EQ(sim->meter().count(Call::kFree), 0) << "the first copy is kept";

  const Address second = in(&kWeights, 1536 * kKiB);
  EXPECT_EQ(place_of(second), Place::kDevice);
  EXPECT_GE(second, first + 4 * kMiB) << "it is not in the rest of a paused page";
  EXPECT_EQ(pause(*allocator, &kWeights, false).moved, 1536 * kKiB);
  EXPECT_EQ(sim->meter().count(Call::kMalloc), 1) << "the second gets none";
  EXPECT_EQ(resume(*allocator, &kCache), 0);
  EXPECT_EQ(resume(*allocator, &kWeights), 3 * kMiB + 1536 * kKiB);
  EXPECT_EQ(resume(*allocator, &kWeights), 0);
}

TEST_F(Pause, IdleAndFreedMemoryDoesNotComeBack) {
  const Address freed = in(&kWeights, 64 * kMiB);
  in(&kWeights, 32 * kMiB);
  allocator->deallocate(in(&kWeights, 100 * kMiB));
  pause(*allocator, &kWeights, true);
  allocator->deallocate(freed);
  EXPECT_EQ(tally().paused, 32 * kMiB);
  EXPECT_EQ(resume(*allocator, nullptr), 32 * kMiB);
  EXPECT_EQ(held(), 32 * kMiB);
}

TEST_F(Pause, APoolKeepsItsIdleAddressesForItsGraph) {
  const PoolId pool = allocator->device(kGpu).pools.create();
  const Address scratch = in(&kCache, 40 * kMiB, pool);
  allocator->deallocate(scratch);
  EXPECT_EQ(pause(*allocator, &kCache, true).moved, 0);
  allocator->release();
  EXPECT_EQ(held(), 0);
  resume(*allocator, &kCache);
  EXPECT_EQ(held(), 40 * kMiB);
  EXPECT_EQ(in(&kCache, 40 * kMiB, pool), scratch);
}

TEST_F(Pause, AResumeThatDoesNotFitTakesNothingAndCanBeRepeated) {
  for (const bool by_limit : {true, false}) {
    start(by_limit ? "limit=1GiB" : "", {.memory = by_limit ? 8 * kGiB : kGiB});
    const Address weights = in(&kWeights, 700 * kMiB);
    pause(*allocator, &kWeights, true);
    const Address other = in(nullptr, 600 * kMiB);
    EXPECT_THAT([&] { resume(*allocator, nullptr); },
                fails_with(Errc::kOutOfMemory, "Another 700.00 MiB is paused"));
    EXPECT_EQ(held(), 600 * kMiB);
    EXPECT_EQ(place_of(weights), Place::kPaused);
    allocator->deallocate(other);
    EXPECT_EQ(resume(*allocator, nullptr), 700 * kMiB);
  }
}

TEST_F(Pause, WithTooLittleHostMemoryNothingIsPaused) {
  start("", {.host_memory = 100 * kMiB});
  const Address weights = in(&kWeights, 200 * kMiB);
  EXPECT_THAT([&] { pause(*allocator, &kWeights, true); },
              fails_with(Errc::kOutOfMemory, "only 100.00 MiB is available"));
  EXPECT_EQ(place_of(weights), Place::kDevice);
  EXPECT_EQ(calls(Call::kUnmap), 0);
  EXPECT_EQ(pause(*allocator, &kWeights, false).moved, 200 * kMiB);
}

TEST_F(Pause, SeventyGibibytesResumeInUnderAThirdOfASecondOfSimulatedDriverTime) {
  for (const Bytes size : {33 * kMiB, 112 * kMiB + 512, 500 * kMiB, 35 * kGiB}) {
    start("");
    while (tally().allocated < 70 * kGiB) in(&kWeights, size);
    pause(*allocator, &kWeights, true);
    const Nanos before = sim->meter().driver_time;
    resume(*allocator, &kWeights);
    const std::chrono::duration<double> taken = sim->meter().driver_time - before;
    std::printf("%.3f s for blocks of %s\n", taken.count(), format_bytes(size).c_str());
    EXPECT_LE(taken.count(), 0.3);
  }
}

TEST_F(Pause, RegionsGetPagesWhereAnEngineGetsSegmentsAndTheRestIsSaidToStay) {
  hosting.program = [] { return HostProgram{.exporter = "an engine"}; };
  allocator.emplace(sim, Settings{}, hosting);
  const Address ordinary = in(nullptr, 30 * kMiB);
  const Address weights = in(&kWeights, 30 * kMiB);
  EXPECT_FALSE(allocator->locate(ordinary)->paged);
  EXPECT_TRUE(allocator->locate(weights)->paged);
  allocator->deallocate(in(&kWeights, 30 * kMiB));
  EXPECT_FALSE(allocator->locate(in(nullptr, 20 * kMiB))->paged);

  const Paused paused = pause(*allocator, nullptr, true);
  EXPECT_EQ(paused.moved, 30 * kMiB);
  EXPECT_THAT(paused.warning, HasSubstr("50.00 MiB of live memory stays on cuda:0"));
  EXPECT_THAT(paused.warning, HasSubstr("an engine"));
}

TEST_F(Pause, ARegionWithoutPagesIsRefusedWithTheReason) {
  start("mode=segments");
  EXPECT_THAT([&] { check_regions(*allocator); }, fails_with(Errc::kDriver, "mode=segments"));
  EXPECT_THAT([&] { in(&kWeights, 1); }, fails_with(Errc::kDriver, "mode=segments"));
}

TEST(PauseOnTheHost, KeepsEveryByteAtItsAddress) {
  Allocator allocator(make_cpu_backend(), {});
  std::vector<std::span<std::uint8_t>> blocks;
  for (const Bytes size : {Bytes{100}, 3 * kMiB + 1, 300 * kMiB, Bytes{70'000}}) {
    const Address block = allocator.allocate({.size = size, .device = kHost, .region = &kWeights});
    blocks.emplace_back(reinterpret_cast<std::uint8_t*>(block), size);
    for (Bytes at = 0; at < size; at += 97) blocks.back()[at] = static_cast<std::uint8_t>(at / 97);
  }
  pause(allocator, &kWeights, true);
  EXPECT_EQ(allocator.ledger.snapshot().sum().reserved, 0);
  EXPECT_DEATH(std::memset(blocks[1].data(), 1, kMiB), "");
  resume(allocator, &kWeights);
  for (const auto block : blocks) {
    Bytes wrong = 0;
    for (Bytes at = 0; at < block.size(); at += 97) {
      wrong += block[at] != static_cast<std::uint8_t>(at / 97) ? 1U : 0U;
    }
    EXPECT_EQ(wrong, 0);
    allocator.deallocate(reinterpret_cast<Address>(block.data()));
  }
  allocator.validate();
}

}  // namespace
}  // namespace tally::test
