// A program with caches of its own, for test_watched.py.
#include <tallyalloc/allocator.h>

#include <cstdio>
#include <vector>

namespace engine {

[[gnu::noinline]] void load_weights(const tally::Allocator& cache, std::vector<void*>& blocks) {
  blocks.push_back(cache.allocate(8 << 20, tally::Location::host()));  // weights
}

}  // namespace engine

int main() try {
  for (int round = 0; round < 200; ++round) {
    const tally::Allocator short_lived;
    short_lived.deallocate(short_lived.allocate(1, tally::Location::host()));
  }
  const tally::Allocator first;
  const tally::Allocator second("limit=64MiB");
  std::vector<void*> blocks;
  engine::load_weights(first, blocks);
  engine::load_weights(second, blocks);
  std::puts("ready");
  std::fflush(stdout);
  std::getchar();
  for (;;) {
    blocks.push_back(second.allocate(1 << 20, tally::Location::host()));  // leak
    second.deallocate(second.allocate(2 << 20, tally::Location::host()));
  }
} catch (const tally::BadAlloc&) {
  return 0;
}
