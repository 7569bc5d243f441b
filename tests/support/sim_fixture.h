// An allocator on a simulated GPU, whose structures are checked after each test.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string_view>

#include "allocator/allocator.h"
#include "backends/sim/sim_backend.h"
#include "tests/support/errors.h"
#include "traces/recorder.h"

namespace tally::test {

inline constexpr Device kGpu{DeviceType::kCuda, 0};
inline constexpr Device kOtherGpu{DeviceType::kCuda, 1};
inline constexpr Stream kSide{1};
inline constexpr Stream kThird{2};

class OnSim : public testing::Test {
 protected:
  OnSim() { start(""); }
  void TearDown() override { allocator->validate(); }

  void start(std::string_view settings, const SimOptions& options = {}) {
    allocator.reset();
    sim = std::make_shared<SimBackend>(options);
    allocator.emplace(sim, Settings{}.with(settings), hosting);
  }

  /// A block with work queued on it.
  Address use(Bytes size, Stream stream = Stream::kDefault, PoolId pool = PoolId::kNone) {
    const Address block = allocator->allocate({size, kGpu, stream, 0, pool});
    sim->queue_work(0, stream);
    return block;
  }

  /// Leaves the memory in the cache, and gives its address.
  Address use_and_free(Bytes size, Stream stream = Stream::kDefault, PoolId pool = PoolId::kNone) {
    const Address block = use(size, stream, pool);
    allocator->deallocate(block);
    return block;
  }

  Tally tally() { return allocator->ledger.snapshot().sum(); }
  Bytes held() const { return sim->meter().held; }
  Nanos waited() const { return sim->meter().waited; }
  std::uint64_t calls(Call call) const { return sim->meter().count(call); }

  Hosting hosting{.open_trace = open_trace};
  std::shared_ptr<SimBackend> sim;
  std::optional<Allocator> allocator;
};

}  // namespace tally::test
