/* The header as C99, and the library with no GPU and no C++ in the caller. */
#include <stdio.h>
#include <string.h>
#include <tallyalloc/tallyalloc.h>

static int failures = 0;

static void check(int holds, const char* text) {
  if (holds) return;
  fprintf(stderr, "failed: %s (last error: %s)\n", text, tally_last_error());
  ++failures;
}

#define CHECK(condition) check(condition, #condition)

int main(void) {
  void* block = NULL;
  void* none = &failures;
  tally_figures figures;

  tally_free(NULL, 0, 0, NULL);
  CHECK(strcmp(tally_last_error(), "") == 0);
  CHECK(tally_configure("limit=64MiB") == TALLY_OK);
  CHECK(tally_configure("limt=1GiB") == TALLY_BAD_SETTING);
  CHECK(strstr(tally_last_error(), "did you mean 'limit'") != NULL);
  CHECK(strstr(tally_settings(), "limit=64MiB") != NULL);

  if (tally_allocate(&block, 1000, 4096, TALLY_CPU, 0, NULL) != TALLY_OK) return 1;
  CHECK((uintptr_t)block % 4096 == 0);
  ((char*)block)[999] = 1;
  CHECK(tally_allocate(&none, 100 << 20, 0, TALLY_CPU, 0, NULL) == TALLY_OUT_OF_MEMORY);
  CHECK(none == NULL);
  CHECK(tally_allocate(&none, 1, 3, TALLY_CPU, 0, NULL) == TALLY_INVALID_ARGUMENT);
  CHECK(tally_allocate(&none, 1, 0, 77, 0, NULL) == TALLY_INVALID_ARGUMENT);
  CHECK(tally_allocate(NULL, 1, 0, TALLY_CPU, 0, NULL) == TALLY_INVALID_ARGUMENT);
  CHECK(tally_allocate(&none, 1, 0, TALLY_CUDA, 99, NULL) == TALLY_NO_DEVICE);
  CHECK(strncmp(tally_mode(TALLY_CPU, 0), "pages: ", 7) == 0);

  CHECK(tally_deallocate(block, NULL) == TALLY_OK);
  CHECK(tally_deallocate(block, NULL) == TALLY_INVALID_POINTER);
  CHECK(tally_release() == TALLY_OK);
  CHECK(tally_get_figures(TALLY_CPU, TALLY_ALL, &figures, sizeof figures) == TALLY_OK);
  CHECK(figures.peak_requested == 1000 && figures.freed_ever == 1024 && figures.reserved == 0);
  CHECK(figures.releases == 1 && figures.out_of_memory_errors == 1);

  CHECK(tally_reset_peaks(TALLY_ALL, TALLY_ALL) == TALLY_OK);
  CHECK(tally_reset_totals(TALLY_CPU, 0) == TALLY_OK);
  /* A binding that declares only the first fields gets only those. */
  CHECK(tally_get_figures(TALLY_ALL, TALLY_ALL, &figures, offsetof(tally_figures, releases)) ==
        TALLY_OK);
  CHECK(figures.peak_requested == 0 && figures.freed_ever == 0 && figures.releases == 1);
  return failures;
}
