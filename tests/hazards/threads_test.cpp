// Several threads. The numbers are those of the table in docs/testing.md.
#include <atomic>
#include <latch>
#include <random>

#include "allocator/named_pools.h"
#include "tests/support/cuda_fixture.h"
#include "tests/support/forked.h"

namespace tally::test {
namespace {

using Threads = OnCuda;

// H7: the work on `collective` cannot end until this thread has allocated again.
TEST_P(Threads, AStrictReleaseCannotHangAHalfLaunchedCollective) {
  start("release_threshold=8MiB", {.waits_block = true});
  const Stream collective = new_stream();
  const Address input = use(kBlock, collective);
  on_thread([&] { allocator->deallocate(input); }).join();
  EXPECT_EQ(tally().releases, 1);
  use(2 * kBlock, collective);
  EXPECT_EQ(waits_and_frees(), 0);
}

// H7
TEST_P(Threads, NoLockIsHeldWhileOneWaitsInARelease) {
  start("", {.waits_block = true});
  const Stream collective = new_stream();
  use_and_free(kBlock, collective);
  const std::jthread releasing = on_thread([&] { allocator->release(); });
  until_a_thread_blocks();
  use_and_free(2 * kBlock, collective);
  use_and_free(100, collective);
  EXPECT_EQ(tally().frees, 3);
  stand_in::set_waits_block(false);
  stand_in::finish_all();
}

TEST_P(Threads, ARequestForAnAddressIsRefusedIfLargeBlocksTakeItOverDuringItsWait) {
  start();
  const Address wanted = use_and_free(512);
  allocator->release();
  const Address busy =
      allocator->allocate({512, kCuda0, {}, 0, allocator->device(kCuda0).pools.create()});
  stand_in::launch_touch(nullptr, busy, 512);
  stand_in::set_waits_block(true);
  const std::jthread asking = on_thread([&] {
    EXPECT_THAT([&] { allocator->allocate({.size = 512, .device = kCuda0, .address = wanted}); },
                fails_with(Errc::kInvalidArgument, "in use, or not in"));
  });
  until_a_thread_blocks();
  use(kBlock);
  stand_in::set_waits_block(false);
  stand_in::finish_all();
}

TEST_P(Threads, AHitDoesNotWaitForAnotherThreadsDriverCall) {
  start();
  use(1000);  // so that the miss cannot take the cached block's page
  const Address cached = use_and_free(1000);
  std::latch inside(1);
  std::latch go_on(1);
  const char* const call = pages() ? "cuMemSetAccess" : "cuMemAlloc";
  stand_in::before_call(call, [&] {
    inside.count_down();
    go_on.wait();
  });
  std::jthread missing = on_thread([&] { use(kBlock); });
  inside.wait();
  for (int i = 0; i < 200; ++i) EXPECT_EQ(use_and_free(1000), cached);
  go_on.count_down();
  missing.join();
  stand_in::before_call(call, {});
}

TEST_P(Threads, ManyAtOnceKeepTheirDataAndTheLedgerExactUnderALimit) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 400;
  start("limit=200MiB,release_threshold=300MiB");
  std::atomic<int> running = kThreads;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (std::uint8_t number = 1; number <= kThreads; ++number) {
    threads.push_back(on_thread([&, number] {
      std::mt19937 random(number);
      const Stream stream = number == 1 ? Stream::kDefault : new_stream();
      for (int round = 0; round < kRounds; ++round) {
        std::array<std::pair<Address, Bytes>, 2> blocks;
        for (auto& [block, size] : blocks) {
          size = 64 + random() % (random() % 2 == 0 ? 100 * kKiB : 12 * kMiB);
          block = use(size, stream);
          stand_in::launch_fill(cu(stream), block + size - 64, 64, number);
        }
        for (const auto& [block, size] : blocks) {
          stand_in::launch_check(cu(stream), block + size - 64, 64, number);
          allocator->deallocate(block);
        }
      }
      --running;
    }));
  }
  while (running > 0) {
    stand_in::finish_all();
    const Tally now = tally();
    EXPECT_EQ(now.allocated, now.allocated_ever - now.freed_ever);
    std::this_thread::yield();
  }
  threads.clear();
  allocator->release();
  EXPECT_EQ(tally().frees, 2 * kThreads * kRounds);
  EXPECT_LE(tally().peak_reserved, 200 * kMiB);
  EXPECT_EQ(stand_in::held_bytes(0), 0);
}

TEST_P(Threads, EachReleaseIsReportedOnceAndNoByteTwice) {
  start("release_threshold=8MiB,cache_limit=2MiB");
  std::atomic<std::uint64_t> reports = 0;
  std::atomic<Bytes> returned = 0;
  allocator->listeners.add([&](const Release& it) {
    ++reports;
    returned += it.returned;
  });
  const auto churn = [&] {
    for (int round = 0; round < 1000; ++round) {
      allocator->deallocate(allocator->allocate({4 * kMiB, kCuda0}));
    }
  };
  {
    const std::array threads{on_thread(churn), on_thread(churn)};
  }
  EXPECT_GT(tally().releases, 100);
  EXPECT_EQ(reports, tally().releases);
  EXPECT_LE(returned, tally().returned_ever);
}

TEST_P(Threads, ARecordedStreamDoesNotWaitForAnotherDeviceToOpen) {
  start("", {.devices = 2});
  const Address block = use(kBlock);
  const Stream side = new_stream();
  std::latch inside(1);
  std::latch go_on(1);
  std::atomic_flag stalled;
  stand_in::before_call("cuDeviceTotalMem", [&] {
    if (stalled.test_and_set()) return;
    inside.count_down();
    go_on.wait();
  });
  std::jthread opening = on_thread([&] { allocator->device(kCuda1).views.mode(); });
  inside.wait();
  EXPECT_TRUE(allocator->record_stream(block, side, 0));
  go_on.count_down();
  opening.join();
  stand_in::before_call("cuDeviceTotalMem", {});
}

TEST_P(Threads, AChildCanUseTheRouterThatAnotherThreadWasUsingAtTheFork) {
  start();
  NamedPools named_pools(*allocator);
  named_pools.begin(kCuda0, {0, 1}, [](Stream /*any*/) { return false; });
  const std::jthread making_pools([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      named_pools.retain(kCuda0, {0, 2});
      named_pools.release(kCuda0, {0, 2});
    }
  });
  for (int child = 0; child < 30; ++child) {
    ASSERT_TRUE(holds_in_child([&] { return named_pools.references(kCuda0, {0, 1}) == 1; }));
  }
}

TALLY_IN_EACH_MODE(Threads);

}  // namespace
}  // namespace tally::test
