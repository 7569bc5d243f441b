// Shorthand for the stand-in's own tests.
// Invariant: a test fails if it ends with a violation that it did not ask for.
// Lock: none; the stand-in takes its own.
#pragma once

#include <gtest/gtest.h>

#include <thread>

#include "tests/stand_in/control.h"

namespace stand_in::testing {

inline constexpr std::size_t kPage = std::size_t{2} << 20;

// Each takes the violations so far and compares their tags, joined by spaces. They are defined out
// of line because the static analyser would otherwise follow both outcomes of every check.
void expect_violations(std::string_view tags, int line = __builtin_LINE());
void expect(CUresult result, int expected, std::string_view tags = "", int line = __builtin_LINE());
void ok(CUresult result, int line = __builtin_LINE());

inline CUcontext use_device(int device) {
  CUcontext context = nullptr;
  ok(cuDevicePrimaryCtxRetain(&context, device));
  ok(cuCtxSetCurrent(context));
  return context;
}

inline void start(const Config& config = {}) {
  reset(config);
  ok(cuInit(0));
  use_device(0);
}

template <class Body>
void on_another_thread(const Body& body) {
  std::thread([&] {
    use_device(0);
    body();
  }).join();
}

inline CUstream new_stream(unsigned int flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  ok(cuStreamCreate(&stream, flags));
  return stream;
}

inline CUevent new_event() {
  CUevent event = nullptr;
  ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

inline CUevent mark(CUstream stream) {
  CUevent event = new_event();
  ok(cuEventRecord(event, stream));
  return event;
}

inline CUdeviceptr new_segment(std::size_t size = kPage) {
  CUdeviceptr address = 0;
  ok(cuMemAlloc(&address, size));
  return address;
}

inline CUmemAllocationProp properties() {
  CUmemAllocationProp made{};
  made.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  made.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  return made;
}

inline CUmemGenericAllocationHandle new_handle(std::size_t size = kPage,
                                               const CUmemAllocationProp& wanted = properties()) {
  CUmemGenericAllocationHandle handle = 0;
  ok(cuMemCreate(&handle, size, &wanted, 0));
  return handle;
}

inline CUdeviceptr reserve(std::size_t size = 8 * kPage) {
  CUdeviceptr address = 0;
  ok(cuMemAddressReserve(&address, size, 0, 0, 0));
  return address;
}

inline CUresult grant(CUdeviceptr address, std::size_t size = kPage, int device = 0,
                      CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device;
  access.flags = flags;
  return cuMemSetAccess(address, size, &access, 1);
}

inline CUdeviceptr map_page(CUmemGenericAllocationHandle handle = new_handle(),
                            CUdeviceptr address = reserve()) {
  ok(cuMemMap(address, kPage, 0, handle, 0));
  ok(grant(address));
  return address;
}

inline std::uint8_t& byte_at(CUdeviceptr address) {
  return *reinterpret_cast<std::uint8_t*>(address);
}

class StandIn : public ::testing::Test {
 protected:
  void SetUp() override { start({.devices = 2}); }
  void TearDown() override { EXPECT_EQ(take_violations(), std::vector<std::string>{}); }
};

}  // namespace stand_in::testing
