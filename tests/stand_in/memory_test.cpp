#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "tests/stand_in/fixture.h"

namespace stand_in::testing {
namespace {

using Memory = StandIn;

TEST_F(Memory, SizesAndAddressesFollowTheGranularity) {
  const CUmemAllocationProp wanted = properties();
  std::size_t granularity = 0;
  ok(cuMemGetAllocationGranularity(&granularity, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT_EQ(granularity, kPage);
  CUmemGenericAllocationHandle handle = 0;
  expect(cuMemCreate(&handle, kPage / 2, &wanted, 0), 1, "granularity");
  expect(cuMemCreate(&handle, kPage, &wanted, 1), 1, "argument");
  ok(cuMemCreate(&handle, kPage, &wanted, 0));
  const CUdeviceptr base = reserve();
  expect(cuMemMap(base + kPage / 2, kPage, 0, handle, 0), 1, "granularity");
  ok(cuMemMap(base + kPage, kPage, 0, handle, 0));
}

TEST_F(Memory, AReservationIsFreedWholeAndEmpty) {
  CUdeviceptr base = 0;
  expect(cuMemAddressReserve(&base, 100, 0, 0, 0), 1, "reservation");
  expect(cuMemAddressReserve(&base, kPage, 3 * kPage, 0, 0), 1, "reservation");
  ok(cuMemAddressReserve(&base, 2 * kPage, 16 * kPage, 0, 0));
  EXPECT_EQ(base % (16 * kPage), 0U);
  map_page(new_handle(), base + kPage);
  expect(cuMemAddressFree(base, 2 * kPage), 1, "reservation");
  ok(cuMemUnmap(base + kPage, kPage));
  expect(cuMemAddressFree(base, kPage), 1, "reservation");
  ok(cuMemAddressFree(base, 2 * kPage));
}

TEST_F(Memory, HandlesAreMappedAndUnmappedWhole) {
  const CUdeviceptr base = reserve(4 * kPage);
  const auto pair = new_handle(2 * kPage);
  expect(cuMemMap(base, kPage, 0, pair, 0), 801, "mapping");
  expect(cuMemMap(base, kPage, kPage, pair, 0), 801, "mapping");
  expect(cuMemMap(base + 3 * kPage, 2 * kPage, 0, pair, 0), 1, "reservation");
  ok(cuMemMap(base, 2 * kPage, 0, pair, 0));
  expect(cuMemMap(base + kPage, kPage, 0, new_handle(), 0), 1, "mapping");
  expect(cuMemUnmap(base, kPage), 1, "mapping");
  map_page(new_handle(), base + 3 * kPage);
  expect(cuMemUnmap(base, 4 * kPage), 1, "mapping");
  expect(grant(base, 4 * kPage), 1, "mapping");
  map_page(new_handle(), base + 2 * kPage);
  ok(cuMemUnmap(base, 4 * kPage));
  EXPECT_EQ(outstanding().mappings, 0U);
}

TEST_F(Memory, EveryNewMappingStartsWithoutRights) {
  const auto handle = new_handle();
  const CUdeviceptr page = map_page(handle);
  ok(cuMemUnmap(page, kPage));
  launch_touch(nullptr, page, 1);
  expect_violations("access");
  ok(cuMemMap(page, kPage, 0, handle, 0));
  launch_check(nullptr, page, 1, 0);
  expect_violations("access");
  ok(grant(page, kPage, 0, CU_MEM_ACCESS_FLAGS_PROT_READ));
  launch_check(nullptr, page, 1, 0);
  expect_violations("");
  launch_touch(nullptr, page, 1);
  expect_violations("access");
  ok(grant(page));
  launch_touch(nullptr, page, kPage);
  expect(grant(page, kPage, 0, CU_MEM_ACCESS_FLAGS_PROT_NONE), 0, "in-use");
}

TEST_F(Memory, PagesReturnWithTheLastHandleOrMapping) {
  const auto handle = new_handle();
  const CUdeviceptr page = map_page(handle);
  ok(cuMemRelease(handle));
  EXPECT_EQ(held_bytes(0), kPage);
  expect(cuMemRelease(handle), 400, "dead-handle");
  expect(cuMemMap(page + kPage, kPage, 0, handle, 0), 400, "dead-handle");
  ok(cuMemUnmap(page, kPage));
  EXPECT_EQ(held_bytes(0), 0U);
  EXPECT_EQ(outstanding(), Outstanding{.reservations = 1});
}

TEST_F(Memory, AliasesShareTheirBytes) {
  const auto handle = new_handle();
  const CUdeviceptr first = map_page(handle);
  const CUdeviceptr second = map_page(handle);
  byte_at(first + 5) = 42;
  EXPECT_EQ(byte_at(second + 5), 42);
  EXPECT_EQ(physical(first + 5), physical(second + 5));
  EXPECT_EQ(physical(first + kPage), std::nullopt);
}

TEST_F(Memory, ABufferMaySpanHandlesButNotLeaveItsSegment) {
  const CUdeviceptr base = map_page();
  map_page(new_handle(), base + kPage);
  ok(cuMemsetD32Async(base + kPage - 4, 0x04030201, 2, nullptr));
  finish_all();
  EXPECT_EQ(byte_at(base + kPage + 3), 4);
  CUdeviceptr start = 0;
  std::size_t size = 0;
  ok(cuMemGetAddressRange(&start, &size, base + kPage + 1));
  EXPECT_EQ(std::pair(start, size), std::pair(base + kPage, kPage));
  launch_touch(nullptr, new_segment(100), 101);
  expect_violations("access");
}

TEST_F(Memory, LegacyIpcTakesOnlyTheBaseOfASegment) {
  CUipcMemHandle handle;
  const CUdeviceptr segment = new_segment();
  expect(cuIpcGetMemHandle(&handle, map_page()), 1, "ipc");
  expect(cuIpcGetMemHandle(&handle, segment + 512), 1, "ipc");
  ok(cuIpcGetMemHandle(&handle, segment));
}

TEST_F(Memory, OnlyTheRequestedTypeIsExportedAndFreedPagesLeaveTheHost) {
  constexpr auto kType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  int file = -1;
  expect(cuMemExportToShareableHandle(&file, new_handle(), kType, 0), 1, "ipc");
  CUmemAllocationProp wanted = properties();
  wanted.requestedHandleTypes = kType;
  ok(cuMemExportToShareableHandle(&file, new_handle(kPage, wanted), kType, 0));
  const auto resident_blocks = [file] {
    struct stat status{};
    return fstat(file, &status) == 0 ? status.st_blocks : -1;
  };
  const auto before = resident_blocks();
  const CUdeviceptr segment = new_segment();
  byte_at(segment) = 1;
  EXPECT_GT(resident_blocks(), before);
  ok(cuMemFree(segment));
  EXPECT_EQ(resident_blocks(), before);
  close(file);
}

TEST_F(Memory, PeerAccessIsOneWayAndLeavesVirtualMemoryOut) {
  const CUdeviceptr segment = new_segment();
  const CUdeviceptr page = map_page();
  CUcontext owner = use_device(0);
  use_device(1);
  launch_touch(nullptr, segment, 1);
  expect_violations("access");
  ok(cuCtxEnablePeerAccess(owner, 0));
  expect(cuCtxEnablePeerAccess(owner, 0), 704);
  launch_touch(nullptr, segment, 1);
  EXPECT_FALSE(can_access(0, new_segment(), 1));
  launch_touch(nullptr, page, 1);
  expect_violations("access");
  ok(grant(page, kPage, 1));
  launch_touch(nullptr, page, 1);
}

TEST_F(Memory, RefusalsByConfigurationAreNoViolations) {
  CUmemAllocationProp rdma = properties();
  rdma.allocFlags.gpuDirectRDMACapable = 1;
  start(
      {.devices = 2, .rdma_access_fails = true, .largest_reservation = 8 * kPage, .peers = false});
  CUdeviceptr base = 0;
  expect(cuMemAddressReserve(&base, 9 * kPage, 0, 0, 0), 2);
  base = map_page();
  expect(grant(base, kPage, 1), 101);
  ok(cuMemMap(base + kPage, kPage, 0, new_handle(kPage, rdma), 0));
  expect(grant(base + kPage), 999);

  start({.rdma = false, .access_fails = true});
  int offered = 1;
  ok(cuDeviceGetAttribute(&offered, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                          0));
  EXPECT_EQ(offered, 0);
  CUmemGenericAllocationHandle handle = 0;
  expect(cuMemCreate(&handle, kPage, &rdma, 0), 801);
  base = reserve();
  ok(cuMemMap(base, kPage, 0, new_handle(), 0));
  expect(grant(base), 999);

  start({.virtual_memory = false});
  expect(cuMemAddressReserve(&base, kPage, 0, 0, 0), 801);
}

TEST_F(Memory, SegmentsAndHandlesDrawOnOneSupply) {
  start({.memory = 3 * kPage});
  new_handle();
  CUdeviceptr segment = new_segment();
  std::size_t free = 0;
  std::size_t total = 0;
  ok(cuMemGetInfo(&free, &total));
  EXPECT_EQ(std::pair(free, total), std::pair(kPage, 3 * kPage));
  expect(cuMemAlloc(&segment, kPage + 1), 2);
  expect(cuMemFree(segment + 512), 1, "dead-handle");
  ok(cuMemFree(segment));
  expect(cuMemFree(segment), 1, "dead-handle");
  ok(cuMemAlloc(&segment, 2 * kPage));
}

TEST_F(Memory, ThousandsOfHandlesInAHugeRangeNeedFewDescriptors) {
  constexpr std::size_t kHandles = 3000;
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit few{64, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  start({.memory = kHandles * kPage});
  const CUdeviceptr base = reserve(std::size_t{200} << 30);
  for (std::size_t i = 0; i < kHandles; ++i) map_page(new_handle(), base + i * kPage);
  EXPECT_TRUE(can_access(0, base, kHandles * kPage));
  EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
}

TEST_F(Memory, UnmappingUnderWorkIsCaughtOnlyForTheAddressInUse) {
  const auto handle = new_handle();
  const CUdeviceptr used = map_page(handle);
  const CUdeviceptr alias = map_page(handle);
  launch_fill(nullptr, used + 100, 1, 1);
  ok(cuMemUnmap(alias, kPage));
  ok(cuMemRelease(handle));
  expect(cuMemUnmap(used, kPage), 0, "in-use");
  finish_all();
}

TEST_F(Memory, FreeWaitsForItsOwnDeviceAndProtectsNothing) {
  const CUdeviceptr busy = new_segment();
  CUstream own = new_stream();
  use_device(1);
  CUstream other = new_stream();
  launch_touch(other, new_segment(), 1);
  use_device(0);
  launch_touch(own, busy, 1);
  ok(cuMemFree(new_segment()));
  ok(cuStreamQuery(own));
  expect(cuStreamQuery(other), 600);
  launch_touch(own, busy, 1);
  expect(cuMemFree(busy), 0, "in-use");
}

TEST_F(Memory, PageableCopiesStageTheirSourceAndWaitForTheirResult) {
  const CUdeviceptr segment = new_segment();
  std::array<std::uint8_t, 2> host{7, 8};
  ok(cuMemcpyHtoDAsync(segment, host.data(), host.size(), nullptr));
  host = {};
  EXPECT_EQ(byte_at(segment), 0);
  ok(cuMemcpyDtoHAsync(host.data(), segment, host.size(), nullptr));
  EXPECT_EQ(host[1], 8);
}

TEST_F(Memory, PinnedCopiesUseTheHostBufferWhenTheyRun) {
  void* pinned = nullptr;
  ok(cuMemHostAlloc(&pinned, 100, CU_MEMHOSTALLOC_PORTABLE));
  EXPECT_EQ(pinned_bytes(), 100U);
  const auto host = reinterpret_cast<CUdeviceptr>(pinned);
  const CUdeviceptr segment = new_segment();
  ok(cuMemcpyHtoDAsync(segment, pinned, 100, nullptr));
  byte_at(host) = 9;
  finish_all();
  EXPECT_EQ(byte_at(segment), 9);
  ok(cuMemcpyDtoHAsync(pinned, segment + 100, 100, nullptr));
  EXPECT_EQ(byte_at(host), 9);
  expect(cuMemFree(host), 1, "dead-handle");
  expect(cuMemFreeHost(pinned), 0, "in-use");
  EXPECT_EQ(pinned_bytes(), 0U);
}

}  // namespace
}  // namespace stand_in::testing
