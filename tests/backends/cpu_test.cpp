#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "allocator/allocator.h"
#include "backends/cpu/cpu_backend.h"

namespace tally {
namespace {

class OnCpu : public testing::TestWithParam<const char*> {
 protected:
  char* filled(Bytes size, char value) {
    auto* const block = reinterpret_cast<char*>(allocator.allocate({size, kHost}));
    std::memset(block, value, size);
    return block;
  }

  void free(char* block) { allocator.deallocate(reinterpret_cast<Address>(block)); }

  Allocator allocator{make_cpu_backend(), Settings{}.with(GetParam())};
};

/// As the kernel sees it. Addresses that are not mapped at all have none.
Bytes resident_bytes(char* from, Bytes size) {
  const auto page = static_cast<Bytes>(getpagesize());
  std::vector<unsigned char> pages(size / page);
  if (mincore(from, size, pages.data()) != 0) return 0;
  return page * static_cast<Bytes>(std::ranges::count_if(pages, [](auto it) { return it & 1; }));
}

TEST_P(OnCpu, ReleasedMemoryReallyGoesBackToTheSystem) {
  char* const block = filled(64 * kMiB, 1);
  free(block);
  EXPECT_EQ(resident_bytes(block, 64 * kMiB), 64 * kMiB);
  allocator.release();
  EXPECT_EQ(resident_bytes(block, 64 * kMiB), 0);
}

TEST_P(OnCpu, AForkedChildHasItsOwnCopyAndCanAllocate) {
  char* const shared = filled(6 * kMiB, 1);
  const auto child = [&] {
    const bool inherited = shared[5 * kMiB] == 1;
    std::memset(shared, 2, 6 * kMiB);
    free(shared);
    const bool allocates = filled(20 * kMiB, 3)[0] == 3;
    _exit(inherited && allocates ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(std::count(shared, shared + 6 * kMiB, 1), 6 * kMiB);
  free(shared);
}

TEST_P(OnCpu, AForkWhileAnotherThreadAllocatesLeavesNoLockHeld) {
  // ThreadSanitizer cannot follow a child that starts a thread. The timer has its own test of that.
  allocator.configuration.change("timer=off");
  std::atomic<bool> stop = false;
  std::thread busy([&] {
    for (Bytes i = 0; !stop; ++i) {
      allocator.deallocate(allocator.allocate({1 + i % 7 * kMiB, kHost}));
      if (i % 5 == 0) allocator.release();
    }
  });
  const auto child = [&] {
    alarm(60);
    free(filled(9 * kMiB, 1));
    allocator.release();
    _exit(allocator.ledger.snapshot().sum().allocations > 0 ? 0 : 1);
  };
  for (int i = 0; i < 30; ++i) EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
  stop = true;
  busy.join();
}

TEST_P(OnCpu, BlocksAreSplitIn64ByteUnits) {
  char* const first = filled(1, 1);
  char* const second = filled(65, 2);
  EXPECT_EQ(second - first, 64);
  EXPECT_EQ(allocator.ledger.snapshot().sum(kHost).allocated, 192);
  free(first);
  free(second);
}

INSTANTIATE_TEST_SUITE_P(EachMode, OnCpu, testing::Values("mode=pages", "mode=segments"),
                         [](const auto& it) { return std::string(it.param + 5); });

}  // namespace
}  // namespace tally
