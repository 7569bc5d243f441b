// What must not get slow as a job grows: more blocks, more threads, more mapped memory. Through the
// C ABI, on the null driver.
#include <malloc.h>
#include <tallyalloc/tallyalloc.h>

#include <array>
#include <atomic>
#include <barrier>
#include <cmath>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "base/quick_lock.h"
#include "bench/micro/null_driver.h"
#include "bench/micro/script.h"

namespace tally::micro {
namespace {

void* take(Bytes size, int device = 0) {
  return tally_malloc(size, device, nullptr);
}

void give(void* block, int device = 0) {
  tally_free(block, 0, device, nullptr);
}

struct DevicePlayer {
  void allocate(std::uint32_t slot, Bytes size, std::uint32_t /*stream*/) {
    blocks[slot] = take(size, device);
  }
  void free(std::uint32_t slot) { give(blocks[slot], device); }

  int device = 0;
  std::vector<void*> blocks;
};

void host_bytes_per_block(benchmark::State& state) {
  const auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  give(take(1));
  DevicePlayer crowd{0, std::vector<void*>(kCrowd)};
  const std::size_t before = in_use();
  while (state.KeepRunning()) gather_crowd(crowd);
  state.counters["bytes"] = static_cast<double>(in_use() - before) / kCrowd;
  for (void* const block : crowd.blocks) give(block);
  tally_release();
}

/// Shares nothing with another thread, so it shows how well the machine itself runs two.
struct LonePlayer {
  void allocate(std::uint32_t slot, Bytes size, std::uint32_t /*stream*/) {
    blocks[slot] = sizes.insert(size);
  }
  void free(std::uint32_t slot) { sizes.erase(blocks[slot]); }

  int device = 0;
  std::vector<std::multiset<Bytes>::iterator> blocks;
  std::multiset<Bytes> sizes;
};

template <typename Player>
double time_threads(const Script& script, int count) {
  std::barrier line(count);
  const auto work = [&](int device) {
    Player player{device, decltype(Player::blocks)(script.slots)};
    play(script, player);
    line.arrive_and_wait();
    return nanos_of(
        [&] {
          for (int turn = 0; turn < 8; ++turn) play(script, player);
          line.arrive_and_wait();
        },
        CLOCK_MONOTONIC);
  };
  const std::jthread second = count == 2 ? std::jthread(work, 1) : std::jthread();
  return work(0);
}

void two_threads(benchmark::State& state, const Script* script) {
  std::map<int, double> ours{{1, HUGE_VAL}, {2, HUGE_VAL}};
  std::map<int, double> control = ours;
  while (state.KeepRunning()) {
    for (const int count : {1, 2}) {
      ours[count] = std::min(ours[count], time_threads<DevicePlayer>(*script, count));
      control[count] = std::min(control[count], time_threads<LonePlayer>(*script, count));
    }
  }
  state.counters["rate"] = 2 * ours[1] / ours[2];
  state.counters["control"] = 2 * control[1] / control[2];
  tally_release();
}

/// Sixteen threads make hits on one device, until they have made a number of them together.
void shares_of_threads(benchmark::State& state) {
  constexpr int kThreads = 16;
  constexpr std::uint64_t kBatches = 100'000;
  std::array<std::uint64_t, kThreads> batches{};
  std::atomic<std::uint64_t> in_all = 0;
  std::barrier line(kThreads);
  const auto work = [&](std::uint64_t* own) {
    line.arrive_and_wait();
    for (; in_all++ < kBatches; ++*own) {
      for (int i = 0; i < 100; ++i) give(take(4 * kKiB));
    }
  };
  while (state.KeepRunning()) {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (std::uint64_t& own : batches) threads.emplace_back(work, &own);
  }
  const auto [least, most] = std::ranges::minmax(batches);
  state.counters["share"] = static_cast<double>(least) / static_cast<double>(most);
  tally_release();
}

/// The lock that a hit takes, beside the library's, in a process that has more than one thread.
void locks(benchmark::State& state) {
  constexpr int kRounds = 100'000;
  std::jthread([] {}).join();
  const auto time = [&](const char* name, auto& lock) {
    const double each = nanos_of([&] {
                          for (int i = 0; i < kRounds; ++i) {
                            const std::lock_guard held(lock);
                            benchmark::ClobberMemory();
                          }
                        }) /
                        kRounds;
    double& best = state.counters.try_emplace(name, each).first->second.value;
    best = std::min(best, each);
  };
  QuickLock ours;
  std::mutex standard;
  while (state.KeepRunning()) {
    time("ours", ours);
    time("standard", standard);
  }
}

/// The driver holds `stalled` until the hits are over, so hits that waited for it would never end.
void hits_beside(benchmark::State& state, void (*stalled)()) {
  NullDriver& driver = null_driver();
  const auto time_hits = [] {
    double best = HUGE_VAL;
    for (int turn = 0; turn < 100; ++turn) {
      best = std::min(best, nanos_of(
                                [] {
                                  for (int i = 0; i < 1000; ++i) give(take(4 * kKiB));
                                },
                                CLOCK_MONOTONIC));
    }
    return best;
  };
  void* const neighbour = take(1);
  give(take(64 * kMiB));
  while (state.KeepRunning()) {
    const double alone = time_hits();
    driver.stall = true;
    const std::jthread other(stalled);
    while (driver.stalled_calls == 0) std::this_thread::yield();
    state.counters["time"] = time_hits() / alone;
    driver.stall = false;
  }
  give(neighbour);
  tally_release();
}

/// Fills 140 GiB with blocks of 1 to 64 MiB, frees one in four, and asks for more than fits in any
/// gap. Each miss also removes the old mappings of the one before.
void miss_in_a_full_heap(benchmark::State& state, Bytes size) {
  std::mt19937_64 random(1);
  std::vector<void*> blocks;
  for (Bytes total = 0; total < 140 * kGiB;) {
    const double mebibytes = std::exp2(std::uniform_real_distribution(0.0, 6.0)(random));
    const auto bytes = static_cast<Bytes>(mebibytes * kMiB);
    blocks.push_back(take(bytes));
    total += bytes;
  }
  for (std::size_t i = 0; i < blocks.size(); i += 4) give(std::exchange(blocks[i], nullptr));

  const std::uint64_t mapped_before = null_driver().pages_mapped;
  double nanos = 0;
  int misses = 0;
  while (state.KeepRunning()) {
    const std::uint64_t mapped = null_driver().pages_mapped;
    void* block = nullptr;
    const double taken = nanos_of([&] { block = take(size); });
    blocks.push_back(block);
    if (null_driver().pages_mapped == mapped) continue;
    nanos += taken;
    ++misses;
  }
  state.counters["us"] = nanos / 1000 / misses;
  state.counters["pages"] =
      static_cast<double>(null_driver().pages_mapped - mapped_before) / misses;
  for (void* const block : blocks) give(block);
  tally_release();
}

}  // namespace

void add_scaling(const std::vector<Script>& scripts) {
  add("scaling/block", 1, host_bytes_per_block);
  for (const Script& script : scripts) add("threads/" + script.name, kTurns, two_threads, &script);
  add("scaling/locks", kTurns, locks);
  add("scaling/fairness", 1, shares_of_threads);
  add("scaling/beside-mapping", 1, hits_beside, [] { give(take(kGiB)); });
  add("scaling/beside-release", 1, hits_beside, [] { tally_release(); });
  for (const int mebibytes : {80, 512, 4096}) {
    add("miss/" + std::to_string(mebibytes), std::min(200, 24 * 1024 / mebibytes),
        miss_in_a_full_heap, static_cast<Bytes>(mebibytes) * kMiB);
  }
}

}  // namespace tally::micro
