// Host memory, with a write to each page of each new block: tallyalloc, or the process's malloc.
#include <dlfcn.h>
#include <tallyalloc/tallyalloc.h>

#include <cstdlib>

#include "bench/micro/script.h"

namespace tally::micro {
namespace {

struct HostCalls {
  void* (*allocate)(std::size_t);
  void (*free)(void*);
};

class HostPlayer {
 public:
  HostPlayer(HostCalls calls, std::uint32_t slots) : calls_(calls), blocks_(slots) {}

  void allocate(std::uint32_t slot, Bytes size, std::uint32_t /*stream*/) {
    auto* const block = static_cast<volatile char*>(blocks_[slot] = calls_.allocate(size));
    if (block == nullptr) throw std::bad_alloc();
    for (Bytes offset = 0; offset < size; offset += 4 * kKiB) block[offset] = 1;
  }
  void free(std::uint32_t slot) { calls_.free(blocks_[slot]); }

 private:
  const HostCalls calls_;
  std::vector<void*> blocks_;
};

void* allocate_on_host(std::size_t size) {
  void* block = nullptr;
  tally_allocate(&block, size, 0, TALLY_CPU, 0, nullptr);
  return block;
}

void free_on_host(void* block) {
  tally_deallocate(block, nullptr);
}

void time_host(benchmark::State& state, const Script* script, HostCalls calls) {
  HostPlayer player(calls, script->slots);
  // A turn that takes minutes is not repeated. Those traces write to each page hundreds of times,
  // so a cold start is a small part of it.
  double spent = 0;
  while (state.KeepRunning()) {
    for (int turn = 0; turn < kTurns && spent < (turn < 2 ? 60e9 : 10e9); ++turn) {
      spent += nanos_of([&] { take_turn(state, "time", *script, player); });
    }
  }
  tally_release();
  Dl_info origin{};
  if (dladdr(dlsym(RTLD_DEFAULT, "malloc"), &origin) != 0) state.SetLabel(origin.dli_fname);
}

}  // namespace

void add_host(const std::vector<Script>& scripts) {
  for (const Script& script : scripts) {
    if (script.peak >= 5 * kGiB) continue;
    add("host-tallyalloc/" + script.name, 1, time_host, &script,
        HostCalls{allocate_on_host, free_on_host});
    add("host-malloc/" + script.name, 1, time_host, &script, HostCalls{std::malloc, std::free});
  }
}

}  // namespace tally::micro
