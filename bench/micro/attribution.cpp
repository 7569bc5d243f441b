// What tags and the event history add to a cache hit through the C ABI, as ratios to a plain hit.
#include <tallyalloc/tag.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "accounting/event_reader.h"
#include "adapters/bridge.h"
#include "bench/micro/script.h"

namespace tally::micro {
namespace {

/// The fastest of many short turns, which is what a busy machine disturbs least.
class Fastest {
 public:
  void take_a_turn() {
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < kCalls / 2; ++i) {
      void*& block = blocks_[i * 7 % blocks_.size()];
      tally_deallocate(block, nullptr);
      tally_allocate(&block, 64 + i * 977 % 8192, 0, TALLY_CPU, 0, nullptr);
    }
    best_ = std::min<Nanos>(best_, std::chrono::steady_clock::now() - start);
  }

  double nanos_per_call() const { return static_cast<double>(best_.count()) / kCalls; }

 private:
  static constexpr std::size_t kCalls = 2048;
  static inline std::array<void*, 64> blocks_{};
  Nanos best_ = Nanos::max();
};

void compare(benchmark::State& state) {
  Bridge& bridge = *tally_private_bridge(TALLY_STAMP);
  Fastest plain;
  Fastest tagged;
  Fastest profiling;
  Fastest profiled_before;
  // A process that has never been profiled exists only once, so that part comes first.
  for (benchmark::IterationCount turn = 0; turn < state.max_iterations; ++turn) {
    plain.take_a_turn();
    const TagScope outer("outer");
    const TagScope inner("inner");
    tagged.take_a_turn();
  }
  {
    const EventReader reader(bridge.figures().ledger(), 100'000);
    while (state.KeepRunning()) profiling.take_a_turn();
  }
  for (benchmark::IterationCount turn = 0; turn < state.max_iterations; ++turn) {
    profiled_before.take_a_turn();
  }
  state.counters["plain_ns"] = plain.nanos_per_call();
  state.counters["tagged"] = tagged.nanos_per_call() / plain.nanos_per_call();
  state.counters["profiler_on"] = profiling.nanos_per_call() / plain.nanos_per_call();
  state.counters["profiler_off"] = profiled_before.nanos_per_call() / plain.nanos_per_call();
}

}  // namespace

void add_attribution() {
  add("attribution/hit", 10'000, compare);
}

}  // namespace tally::micro
