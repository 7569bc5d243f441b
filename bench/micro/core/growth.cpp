// How the time of a call grows with ten times as many streams, gaps, blocks or pools. On the CUDA
// back end and the null driver.
#include <algorithm>
#include <cmath>
#include <random>

#include "allocator/allocator.h"
#include "backends/cuda/cuda_backend.h"
#include "bench/micro/script.h"

namespace tally::micro {
namespace {

constexpr Device kFirstGpu{DeviceType::kCuda, 0};
constexpr std::uint64_t kTimedCalls = 1000;

Stream nth_stream(std::uint64_t number) {
  return Stream{0x1000 + 0x10 * number};
}

template <typename Call>
double time_each(std::uint64_t count, Call call) {
  const auto all = [&] {
    for (std::uint64_t i = 0; i < count; ++i) call(i);
  };
  return nanos_of(all) / static_cast<double>(count);
}

/// Each stream misses twice, keeps one block and frees the other.
double miss_among_streams(Allocator& allocator, std::uint64_t count) {
  return time_each(count, [&](std::uint64_t i) {
    allocator.allocate({kKiB, kFirstGpu, nth_stream(i)});
    allocator.deallocate(allocator.allocate({4 * kMiB, kFirstGpu, nth_stream(i)}), nth_stream(i));
  });
}

std::vector<Address> small_blocks(Allocator& allocator, std::uint64_t count) {
  std::vector<Address> blocks(count);
  for (Address& block : blocks) block = allocator.allocate({kKiB, kFirstGpu});
  return blocks;
}

double miss_beside_gaps(Allocator& allocator, std::uint64_t count) {
  const std::vector<Address> blocks = small_blocks(allocator, 2 * count);
  for (std::size_t i = 0; i < blocks.size(); i += 2) allocator.deallocate(blocks[i]);
  return time_each(kTimedCalls,
                   [&](std::uint64_t) { allocator.allocate({kMiB, kFirstGpu, nth_stream(0)}); });
}

double inner_pointer_among_blocks(Allocator& allocator, std::uint64_t count) {
  const std::vector<Address> blocks = small_blocks(allocator, count);
  std::mt19937_64 random(1);
  std::vector<Address> chosen(kTimedCalls / 10);
  for (Address& it : chosen) it = blocks[random() % count] + 8;
  return time_each(100 * kTimedCalls, [&](std::uint64_t i) {
    allocator.record_stream(chosen[i % chosen.size()], nth_stream(0));
  });
}

double release_among_pools(Allocator& allocator, std::uint64_t count) {
  std::vector<PoolId> pools(count);
  for (PoolId& pool : pools) {
    pool = allocator.device(kFirstGpu).pools.create();
    allocator.deallocate(allocator.allocate({kKiB, kFirstGpu, Stream::kDefault, 0, pool}));
  }
  return time_each(kTimedCalls / 2, [&](std::uint64_t i) {
    allocator.device(kFirstGpu).pools.release(pools[i]);
    allocator.device(kFirstGpu).pools.return_released({});
  });
}

/// The blocks outlive their pool, and are freed in a random order.
double free_in_released_pool(Allocator& allocator, std::uint64_t count) {
  const PoolId pool = allocator.device(kFirstGpu).pools.create();
  std::vector<Address> blocks(count);
  for (Address& it : blocks) it = allocator.allocate({kKiB, kFirstGpu, Stream::kDefault, 0, pool});
  allocator.device(kFirstGpu).pools.release(pool);
  std::ranges::shuffle(blocks, std::mt19937_64(1));
  return time_each(count, [&](std::uint64_t i) { allocator.deallocate(blocks[i]); });
}

void time_growth(benchmark::State& state, double (*job)(Allocator&, std::uint64_t),
                 std::uint64_t few) {
  std::array best{HUGE_VAL, HUGE_VAL};
  while (state.KeepRunning()) {
    for (const std::size_t many : {0U, 1U}) {
      Allocator allocator(make_cuda_backend(), Settings{}.with("mode=pages"));
      best[many] = std::min(best[many], job(allocator, many == 1 ? 10 * few : few));
    }
  }
  state.counters["time"] = best[1] / best[0];
  state.counters["ns"] = best[1];
}

}  // namespace

void add_growth() {
  constexpr int kRuns = 5;
  add("growth/streams", kRuns, time_growth, miss_among_streams, std::uint64_t{1600});
  add("growth/gaps", kRuns, time_growth, miss_beside_gaps, std::uint64_t{10'000});
  add("growth/blocks", kRuns, time_growth, inner_pointer_among_blocks, std::uint64_t{10'000});
  add("growth/pools", kRuns, time_growth, release_among_pools, std::uint64_t{1000});
  add("growth/released", kRuns, time_growth, free_in_released_pool, std::uint64_t{5000});
}

}  // namespace tally::micro
