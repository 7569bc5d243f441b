// For the CUDA examples.
#pragma once

#include <cuda_runtime_api.h>
#include <tallyalloc/tallyalloc.h>

#include <cstdio>
#include <cstdlib>

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s. %s\n", cudaGetErrorString(status), tally_last_error());
  std::exit(2);
}

/// Gives the program's exit status.
inline int report(bool right, const tally_figures& figures) {
  std::printf("%zu allocations, %zu frees, at most %zu bytes live and %zu reserved\n",
              figures.allocations, figures.frees, figures.peak_requested, figures.peak_reserved);
  std::puts(right ? "the results are right" : "the results are WRONG");
  return right ? 0 : 1;
}
