// A trace as bare calls, and the timing of allocators that take turns at it.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <string>
#include <vector>

#include "base/bytes.h"

namespace tally::micro {

/// Ends with every block freed. Slots are reused, so that the caller's own table stays small.
struct Script {
  struct Call {
    Bytes size = 0;  ///< 0 for a free.
    std::uint32_t slot = 0;
    std::uint32_t stream = 0;  ///< 0 is the default stream.
  };

  std::string name;
  std::vector<Call> calls;
  std::uint32_t slots = 0;
  std::uint32_t streams = 1;
  Bytes peak = 0;
};

Script read_script(const std::string& path);

/// A player has allocate(slot, size, stream) and free(slot).
template <typename Player>
void play(const Script& script, Player& player) {
  for (const Script::Call& call : script.calls) {
    if (call.size > 0) {
      player.allocate(call.slot, call.size, call.stream);
    } else {
      player.free(call.slot);
    }
  }
}

/// By default in this thread's CPU time, which leaves out what other programs take of the core.
template <typename Work>
double nanos_of(Work work, clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec start{};
  timespec end{};
  clock_gettime(clock, &start);
  work();
  clock_gettime(clock, &end);
  return static_cast<double>((end.tv_sec - start.tv_sec) * 1'000'000'000 + end.tv_nsec -
                             start.tv_nsec);
}

/// Plays once, and keeps the time of a call under `name` if it is the fastest so far. The fastest
/// turn is a warm one, and the one that a busy machine has disturbed least.
template <typename Player>
void take_turn(benchmark::State& state, const std::string& name, const Script& script,
               Player& player) {
  const double each =
      nanos_of([&] { play(script, player); }) / static_cast<double>(script.calls.size());
  double& best = state.counters.try_emplace(name, each).first->second.value;
  best = std::min(best, each);
}

inline constexpr int kTurns = 15;

inline constexpr std::uint32_t kCrowd = 1'000'000;

/// Has `player` allocate a million small blocks.
template <typename Player>
void gather_crowd(Player& player) {
  for (std::uint32_t i = 0; i < kCrowd; ++i) player.allocate(i, 512 * (1 + i * 7 % 16), 0);
}

template <typename... Arguments>
void add(const std::string& name, int iterations, const Arguments&... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)->Iterations(iterations);
}

// Each of these registers the benchmarks of its file.
void add_torch(const std::vector<Script>& scripts, const std::string& adapter);
void add_cub(const std::vector<Script>& scripts);
void add_rmm(const std::vector<Script>& scripts);
void add_growth();
void add_host(const std::vector<Script>& scripts);
void add_scaling(const std::vector<Script>& scripts);
void add_attribution();

}  // namespace tally::micro
