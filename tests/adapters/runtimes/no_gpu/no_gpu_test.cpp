// The adapters in a C++17 program that has neither a driver nor a vendor's runtime.
#include <gtest/gtest.h>
#include <tallyalloc/pmr.h>
#include <tallyalloc/thrust.h>
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/system/cpp/execution_policy.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>

namespace {

TEST(HostResource, ServesStandardContainers) {
  const tally::Allocator allocator;
  tally::HostResource resource(allocator);
  {
    std::pmr::map<int, std::pmr::string> words(&resource);
    for (int i = 0; i < 1000; ++i) words[i].assign(100, static_cast<char>('a' + i % 26));
    EXPECT_EQ(std::string(words[27]), std::string(100, 'b'));
    EXPECT_EQ(allocator.figures(tally::Location::host()).allocations, 2000U);
  }
  EXPECT_EQ(allocator.figures().allocated, 0U);
}

TEST(HostResource, KeepsTheStandardsRules) {
  tally::HostResource resource{tally::Allocator("limit=64MiB")};
  for (const std::size_t alignment : {1U, 64U, 4096U, 1U << 22}) {
    void* const empty = resource.allocate(0, alignment);
    void* const other = resource.allocate(0, alignment);
    EXPECT_NE(empty, other);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(other) % alignment, 0U);
    resource.deallocate(empty, 0, alignment);
    resource.deallocate(other, 0, alignment);
  }
  EXPECT_THROW(static_cast<void>(resource.allocate(std::size_t{1} << 30)), std::bad_alloc);
  EXPECT_TRUE(resource == tally::HostResource(resource.allocator()));
  EXPECT_FALSE(resource == tally::HostResource());
  EXPECT_FALSE(resource == *std::pmr::new_delete_resource());
}

using Vector = thrust::device_vector<int, tally::ThrustAllocator<int>>;

TEST(ThrustOnTheCpu, SortsAVectorWithItsTemporaries) {
  const tally::Allocator allocator;
  tally::ThrustAllocator<> temporaries(allocator);
  const std::uint64_t before = tally::Allocator::process().figures().requested;
  Vector values(1000);
  EXPECT_EQ(tally::Allocator::process().figures().requested - before, 4000U);
  thrust::sequence(values.begin(), values.end());
  thrust::stable_sort(thrust::cpp::par(temporaries), values.begin(), values.end(),
                      std::greater<>());
  for (int i = 0; i < 1000; ++i) ASSERT_EQ(values.data().get()[i], 999 - i);
  EXPECT_GT(allocator.figures().allocations, 0U);
  EXPECT_EQ(allocator.figures().allocated, 0U);
  EXPECT_THROW(static_cast<void>(tally::ThrustAllocator<int>().allocate(SIZE_MAX / 4 + 2)),
               std::bad_alloc);
}

TEST(ThrustOnTheCpu, BlocksGoBackToTheirOwnAllocatorAfterASwapMoveOrCopy) {
  const tally::Allocator first;
  const tally::Allocator second;
  {
    Vector small(10, 1, tally::ThrustAllocator<int>(first));
    Vector large(500, 2, tally::ThrustAllocator<int>(second));
    small.swap(large);
    Vector moved(1, 3, tally::ThrustAllocator<int>(first));
    moved = std::move(small);
    large = moved;
    EXPECT_EQ(large.data().get()[499], 2);
  }
  EXPECT_EQ(first.figures().allocated, 0U);
  EXPECT_EQ(second.figures().allocated, 0U);
}

}  // namespace
