#include <cstdlib>
#include <new>

#include "accounting/event_reader.h"
#include "tests/support/sim_fixture.h"

namespace {
std::size_t host_allocations = 0;
}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++host_allocations;
  if (void* const memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

namespace tally::test {
namespace {

using WarmHit = OnSim;

TEST_F(WarmHit, TakesNothingFromTheHostsHeapAndOnTheDefaultStreamCallsNoDriver) {
  std::vector<Address> blocks(3000);
  for (const Stream stream : {Stream::kDefault, kSide}) {
    const auto step = [&] {
      for (std::size_t i = 0; i < blocks.size(); ++i) blocks[i] = use(1 + i * 997, stream);
      for (const Address block : blocks) allocator->deallocate(block);
    };
    for (int warm_up = 0; warm_up < 3; ++warm_up) step();
    const Meter before = sim->meter();
    const std::size_t allocations = host_allocations;
    step();
    EXPECT_GT(allocations, 0);
    EXPECT_EQ(host_allocations, allocations);
    EXPECT_EQ(sim->meter().calls == before.calls, stream == Stream::kDefault);
  }
}

TEST_F(WarmHit, StaysAsFrugalWhileEventsAreRecorded) {
  const EventReader reader(allocator->ledger, 100);
  const auto step = [&] {
    for (int i = 0; i < 1000; ++i) use_and_free(4096);
  };
  step();
  const Meter before = sim->meter();
  const std::size_t allocations = host_allocations;
  step();
  EXPECT_EQ(host_allocations, allocations);
  EXPECT_EQ(sim->meter().calls, before.calls);
  EXPECT_EQ(reader.contents().dropped, 4000 + 1 - 100);  // the one is the first block's growth
}

}  // namespace
}  // namespace tally::test
