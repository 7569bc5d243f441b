// The benchmarks that run.py runs, a group to a process.
// usage: tallyalloc_bench [--benchmark_...] TORCH_ADAPTER TRACE...
#include <cstdio>
#include <thread>

#include "bench/micro/script.h"

int main(int argc, char** argv) try {
  using namespace tally::micro;
  benchmark::Initialize(&argc, argv);
  if (argc < 3) throw std::runtime_error("usage: tallyalloc_bench TORCH_ADAPTER TRACE...");
  // The C library skips atomic steps in a process that has never had a second thread.
  std::thread([] {}).join();
  std::vector<Script> scripts;
  for (int i = 2; i < argc; ++i) scripts.push_back(read_script(argv[i]));
  add_torch(scripts, argv[1]);
  add_cub(scripts);
  add_rmm(scripts);
  add_growth();
  add_host(scripts);
  add_scaling(scripts);
  add_attribution();
  benchmark::RunSpecifiedBenchmarks();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
