#include <tallyalloc/instance.h>

void* allocate_from_c(size_t size) {
  tally_allocator* shared = NULL;
  void* block = NULL;
  if (tally_process_allocator(&shared) != TALLY_OK) return NULL;
  tally_allocator_allocate(shared, &block, size, 0, TALLY_CPU, 0, NULL);
  return block;
}
