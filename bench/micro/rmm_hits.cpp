// RMM's pool and tallyalloc, each through the two functions of a pluggable allocator.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <tallyalloc/tallyalloc.h>

#include <stdexcept>

#include "bench/micro/script.h"

namespace tally::micro {
namespace {

class PluginPlayer {
 public:
  PluginPlayer(decltype(&tally_malloc) take, decltype(&tally_free) give, const Script& script)
      : take_(take), give_(give), blocks_(script.slots), streams_(script.streams) {
    for (std::size_t i = 1; i < streams_.size(); ++i)
      cudaStreamCreateWithPriority(&streams_[i], 0, 0);
  }

  void allocate(std::uint32_t slot, Bytes size, std::uint32_t stream) {
    blocks_[slot] = {take_(size, 0, streams_[stream]), size, streams_[stream]};
  }
  void free(std::uint32_t slot) {
    const Block& block = blocks_[slot];
    give_(block.address, block.size, 0, block.stream);
  }

 private:
  struct Block {
    void* address = nullptr;
    Bytes size = 0;
    cudaStream_t stream = nullptr;
  };

  const decltype(&tally_malloc) take_;
  const decltype(&tally_free) give_;
  std::vector<Block> blocks_;
  std::vector<cudaStream_t> streams_;
};

[[maybe_unused]] void time_rmm(benchmark::State& state, const Script* script, const char* path) {
  void* const library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  PluginPlayer theirs(reinterpret_cast<decltype(&tally_malloc)>(dlsym(library, "rmm_pool_malloc")),
                      reinterpret_cast<decltype(&tally_free)>(dlsym(library, "rmm_pool_free")),
                      *script);
  PluginPlayer ours(tally_malloc, tally_free, *script);
  while (state.KeepRunning()) {
    take_turn(state, "peer", *script, theirs);
    take_turn(state, "tallyalloc", *script, ours);
  }
  tally_release();
}

}  // namespace

void add_rmm([[maybe_unused]] const std::vector<Script>& scripts) {
#ifdef TALLY_RMM_POOL
  for (const Script& script : scripts)
    add("rmm/" + script.name, kTurns, time_rmm, &script, TALLY_RMM_POOL);
#endif
}

}  // namespace tally::micro
