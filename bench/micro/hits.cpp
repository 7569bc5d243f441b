// The time of a warm call on a trace, beside the C library's malloc in the same run.
// usage: tallyalloc_microbench [--benchmark_...] TRACE...
#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

#include "allocator/allocator.h"
#include "backends/sim/sim_backend.h"
#include "bench/readers/trace.h"

namespace tally {
namespace {

/// Everything goes on one stream, and no memory is touched, so that only bookkeeping is timed.
template <typename Allocate, typename Free>
void time_calls(benchmark::State& state, const Trace& trace, Allocate allocate, Free free) {
  std::vector<Address> blocks(trace.blocks);
  const auto play = [&] {
    for (const TraceEvent& event : trace.events) {
      if (event.op == TraceEvent::Op::kAlloc) blocks[event.block] = allocate(event.size);
      if (event.op == TraceEvent::Op::kFree) free(std::exchange(blocks[event.block], 0));
    }
    for (Address& block : blocks) {
      if (block != 0) free(std::exchange(block, 0));
    }
  };
  for (int warm_up = 0; warm_up < 3; ++warm_up) play();
  while (state.KeepRunning()) play();
  state.counters["per_call"] = {2.0 * trace.blocks, benchmark::Counter::kIsIterationInvariantRate |
                                                        benchmark::Counter::kInvert};
}

void time_tallyalloc(benchmark::State& state, const Trace& trace) {
  // With moves off the heap soon stops missing, and the simulated driver drops out of the time.
  Allocator allocator(std::make_shared<SimBackend>(),
                      Settings{}.with("moves=off,release_threshold=off"));
  constexpr Device kGpu{DeviceType::kCuda, 0};
  time_calls(
      state, trace, [&](Bytes size) { return allocator.allocate({size, kGpu}); },
      [&](Address block) { allocator.deallocate(block, {}, kGpu); });
}

void time_malloc(benchmark::State& state, const Trace& trace) {
  time_calls(
      state, trace, [](Bytes size) { return reinterpret_cast<Address>(std::malloc(size)); },
      [](Address block) { std::free(reinterpret_cast<void*>(block)); });
}

}  // namespace
}  // namespace tally

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  for (int i = 1; i < argc; ++i) {
    const tally::Trace trace = tally::read_trace(argv[i]);
    benchmark::RegisterBenchmark((trace.name + "/tallyalloc").c_str(), tally::time_tallyalloc,
                                 trace);
    benchmark::RegisterBenchmark((trace.name + "/malloc").c_str(), tally::time_malloc, trace);
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
