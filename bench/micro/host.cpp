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

/// A whole job allocates up to a tebibyte, which takes a malloc that unmaps ten minutes to write
/// to.
Script opening_of(const Script& whole) {
  Script opening{.slots = whole.slots};
  std::vector<bool> live(whole.slots);
  Bytes allocated = 0;
  for (const Script::Call& call : whole.calls) {
    if (allocated >= 32 * kGiB) break;
    opening.calls.push_back(call);
    live[call.slot] = call.size > 0;
    allocated += call.size;
  }
  for (std::uint32_t slot = 0; slot < whole.slots; ++slot) {
    if (live[slot]) opening.calls.push_back({0, slot});
  }
  return opening;
}

void time_host(benchmark::State& state, const Script* whole, HostCalls calls) {
  const Script script = opening_of(*whole);
  HostPlayer player(calls, script.slots);
  double spent = 0;
  while (state.KeepRunning()) {
    for (int turn = 0; turn < 2 || (turn < kTurns && spent < 10e9); ++turn) {
      spent += nanos_of([&] { take_turn(state, "time", script, player); });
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
