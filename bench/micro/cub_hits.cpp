// CUB's CachingDeviceAllocator and tallyalloc's, through the same calls.
#include <cuda_runtime_api.h>
#include <tallyalloc/cub.h>

#include <cub/util_allocator.cuh>

#include "bench/micro/script.h"

namespace tally::micro {
namespace {

template <typename Cache>
class CubPlayer {
 public:
  CubPlayer(Cache& cache, std::uint32_t slots, std::uint32_t streams)
      : cache_(cache), blocks_(slots), streams_(streams) {
    for (std::uint32_t i = 1; i < streams; ++i) {
      check(cudaStreamCreateWithPriority(&streams_[i], 0, 0));
    }
  }

  void allocate(std::uint32_t slot, Bytes size, std::uint32_t stream) {
    check(cache_.DeviceAllocate(&blocks_[slot], size, streams_[stream]));
  }
  void free(std::uint32_t slot) { check(cache_.DeviceFree(blocks_[slot])); }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error("a CUB call failed");
  }

  Cache& cache_;
  std::vector<void*> blocks_;
  std::vector<cudaStream_t> streams_;
};

void time_cub(benchmark::State& state, const Script* script) {
  // Bins that double from 512 B, and no limit: nothing else keeps these jobs' blocks in its cache.
  cub::CachingDeviceAllocator their_cache(2U, 9U);
  CachingDeviceAllocator our_cache(2U, 9U);
  CubPlayer theirs(their_cache, script->slots, script->streams);
  CubPlayer ours(our_cache, script->slots, script->streams);
  while (state.KeepRunning()) {
    take_turn(state, "peer", *script, theirs);
    take_turn(state, "tallyalloc", *script, ours);
  }
}

void time_cub_in_crowd(benchmark::State& state, const Script* script) {
  CachingDeviceAllocator cache(2U, 9U);
  CubPlayer player(cache, script->slots, script->streams);
  while (state.KeepRunning()) take_turn(state, "alone", *script, player);
  CubPlayer crowd(cache, kCrowd, 1);
  gather_crowd(crowd);
  for (int turn = 0; turn < kTurns; ++turn) take_turn(state, "crowded", *script, player);
  for (std::uint32_t i = 0; i < kCrowd; ++i) crowd.free(i);
}

}  // namespace

void add_cub(const std::vector<Script>& scripts) {
  for (const Script& script : scripts) {
    add("cub/" + script.name, kTurns, time_cub, &script);
    add("million-cub/" + script.name, kTurns, time_cub_in_crowd, &script);
  }
}

}  // namespace tally::micro
