// Uses each public header that needs no vendor's.
#include <tallyalloc/buffer.h>
#include <tallyalloc/capture.h>
#include <tallyalloc/pmr.h>
#include <tallyalloc/tag.h>

#include <cstdio>
#include <vector>

extern "C" void* allocate_from_c(std::size_t size);

int main() try {
  const tally::TagScope tag("consumer");
  tally::HostResource resource;
  const std::pmr::vector<char> bytes(100, &resource);
  const tally::Buffer buffer(20, tally::Location::host());
  void* const block = allocate_from_c(3);
  const tally::Allocator shared = tally::Allocator::process();
  std::printf("%s %zu\n", tally_version(), shared.figures().requested);
  shared.deallocate(block);
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
