/* Allocates from C, and asks who holds the memory. It needs no GPU; for one, pass TALLY_CUDA or
 * TALLY_HIP, a device index and a stream. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <tallyalloc/tallyalloc.h>

static void check(tally_status status) {
  if (status == TALLY_OK) return;
  fputs(tally_last_error(), stderr);
  fputs("\n", stderr);
  exit(1);
}

static void* allocate(const char* tag, size_t size) {
  void* block = NULL;
  check(tally_push_tag(tag));
  check(tally_allocate(&block, size, 0, TALLY_CPU, 0, NULL));
  check(tally_pop_tag());
  return block;
}

static void print_holder(const tally_holder* holder, void* context) {
  (void)context;
  printf("%s holds %" PRIu64 " bytes\n", holder->tag, holder->requested);
}

int main(void) {
  check(tally_configure("limit=64MiB"));
  void* table = allocate("table", 24 << 20);
  void* frame = NULL;
  for (int step = 0; step < 100; ++step) {
    check(tally_deallocate(frame, NULL));
    frame = allocate("frame", 8 << 20);
  }
  check(tally_visit_holders(TALLY_ALL, TALLY_ALL, print_holder, NULL));

  /* A failure says why, and loses nothing. */
  void* too_much = NULL;
  if (tally_allocate(&too_much, 48 << 20, 0, TALLY_CPU, 0, NULL) != TALLY_OUT_OF_MEMORY) return 1;
  puts(tally_last_error());

  check(tally_deallocate(frame, NULL));
  check(tally_deallocate(table, NULL));
  check(tally_release());
  check(tally_print_summary(stdout));

  tally_figures figures;
  check(tally_get_figures(TALLY_CPU, 0, &figures, sizeof figures));
  return figures.frees == 101 && figures.reserved == 0 ? 0 : 1;
}
