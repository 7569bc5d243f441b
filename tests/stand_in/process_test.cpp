#include <dlfcn.h>

#include <cstdlib>
#include <latch>
#include <stdexcept>

#include "tests/stand_in/c_control.h"
#include "tests/stand_in/fixture.h"
#include "tests/stand_in/plugin.h"

namespace stand_in::testing {
namespace {

using Process = StandIn;
using ::testing::ExitedWithCode;

TEST_F(Process, TheLibraryOpensByTheDriversNameWithVersionedSymbols) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT_NE(library, nullptr);
  EXPECT_EQ(dlsym(library, "cuMemAlloc_v2"), reinterpret_cast<void*>(&cuMemAlloc));
  EXPECT_EQ(dlsym(library, "cuMemAlloc"), nullptr);
  dlclose(library);
}

TEST_F(Process, DevicesDescribeTheConfigurationWithoutGettingAContext) {
  reset({.devices = 2, .memory = kPage, .driver_version = 12040});
  int number = 0;
  ok(cuDriverGetVersion(&number));
  EXPECT_EQ(number, 12040);
  expect(cuDeviceGetCount(&number), 3, "context");
  ok(cuInit(0));
  ok(cuDeviceGetCount(&number));
  EXPECT_EQ(number, 2);
  expect(cuDeviceGet(&number, 2), 101, "argument");
  std::size_t bytes = 0;
  ok(cuDeviceTotalMem(&bytes, 0));
  EXPECT_EQ(bytes, kPage);
  ok(cuDeviceCanAccessPeer(&number, 0, 1));
  EXPECT_EQ(number, 1);
  unsigned int flags = 0;
  ok(cuDevicePrimaryCtxGetState(0, &flags, &number));
  EXPECT_EQ(number, 0);
  use_device(1);
  EXPECT_FALSE(ever_had_context(0));
  EXPECT_TRUE(ever_had_context(1));
}

TEST_F(Process, EachThreadHasItsOwnStackOfContexts) {
  CUcontext second = use_device(1);
  std::thread([second] {
    CUdeviceptr segment = 0;
    expect(cuMemAlloc(&segment, 1), 201, "context");
    expect(cuStreamQuery(nullptr), 201, "context");
    ok(cuCtxPushCurrent(second));
    ok(cuMemAlloc(&segment, 1));
    ok(cuCtxPopCurrent(nullptr));
    expect(cuCtxPopCurrent(nullptr), 201, "context");
  }).join();
  EXPECT_EQ(held_bytes(1), 1U);
  CUcontext current = nullptr;
  ok(cuCtxGetCurrent(&current));
  EXPECT_EQ(current, second);
}

TEST_F(Process, TheLastReleaseDestroysAContextWithoutHidingLeaks) {
  CUstream stream = new_stream();
  new_event();
  new_segment();
  ok(cuDevicePrimaryCtxRelease(0));
  EXPECT_EQ(held_bytes(0), 0U);
  EXPECT_EQ(outstanding(), (Outstanding{.segments = 1, .events = 1}));
  expect(cuStreamQuery(stream), 400, "dead-handle");
  expect(cuCtxSynchronize(), 709, "dead-handle");
  expect(cuDevicePrimaryCtxRelease(0), 201, "context");
}

TEST_F(Process, AnInjectedFailureStrikesOnceAndHasNoEffect) {
  fail_call("cuMemAlloc", 2, CUDA_ERROR_UNKNOWN);
  CUdeviceptr segment = new_segment();
  EXPECT_TRUE(failure_armed());
  expect(cuMemAlloc(&segment, kPage), 999);
  EXPECT_FALSE(failure_armed());
  EXPECT_EQ(held_bytes(0), kPage);
  fail_call("cuMemAlloc", 1, CUDA_ERROR_UNKNOWN);
  clear_failures();
  new_segment();
  EXPECT_EQ(calls("cuMemAlloc"), 3U);
  EXPECT_THROW(calls("cuMemAllocate"), std::invalid_argument);
}

TEST_F(Process, AHookStallsItsThreadAlone) {
  std::latch entered{1};
  std::latch released{1};
  before_call("cuMemCreate", [&] {
    entered.count_down();
    released.wait();
  });
  std::thread stalled([] { new_handle(); });
  entered.wait();
  before_call("cuMemCreate", {});
  new_handle();
  EXPECT_EQ(outstanding().handles, 1U);
  released.count_down();
  stalled.join();
  EXPECT_EQ(outstanding().handles, 2U);
}

TEST_F(Process, AStickyErrorNeverClears) {
  CUdeviceptr segment = new_segment();
  poison(CUDA_ERROR_ILLEGAL_ADDRESS);
  expect(cuMemFree(segment), 700);
  expect(cuMemAlloc(&segment, 1), 700);
  const char* name = nullptr;
  ok(cuGetErrorName(CUDA_ERROR_ILLEGAL_ADDRESS, &name));
  EXPECT_STREQ(name, "CUDA_ERROR_ILLEGAL_ADDRESS");
}

TEST_F(Process, CallsAfterShutdownAreViolations) {
  const CUdeviceptr segment = new_segment();
  shut_down();
  expect(cuMemFree(segment), 4, "shutdown");
}

TEST_F(Process, AForkedChildMayExitButNotCall) {
  const CUdeviceptr segment = new_segment();
  byte_at(segment) = 1;
  EXPECT_EXIT(cuMemFree(segment), ExitedWithCode(kForkStatus), "fork: cuMemFree");
  EXPECT_EXIT(std::exit(0), ExitedWithCode(0), "");
  EXPECT_EQ(byte_at(segment), 1);
}

TEST_F(Process, UntakenViolationsFailTheExitStatus) {
  const auto misuse_and_exit = [](bool take) {
    start();
    cuMemRelease(1);
    if (take) take_violations();
    std::exit(0);
  };
  EXPECT_EXIT(misuse_and_exit(false), ExitedWithCode(kViolationStatus),
              "dead-handle: cuMemRelease");
  EXPECT_EXIT(misuse_and_exit(true), ExitedWithCode(0), "");
}

TEST_F(Process, TheCInterfaceDrivesWorkAndReportsViolationsAsLines) {
  const CUdeviceptr segment = new_segment();
  stand_in_launch_fill(nullptr, segment, 2, 7);
  stand_in_finish(nullptr);
  EXPECT_EQ(byte_at(segment), 7);
  EXPECT_STREQ(stand_in_take_violations(), "");
  stand_in_launch_touch(nullptr, segment, kPage + 1);
  stand_in_launch_check(nullptr, segment, 3, 7);
  stand_in_finish_all();
  const std::string text = stand_in_take_violations();
  EXPECT_TRUE(text.starts_with("access: ") && text.find("\ndata: ") != std::string::npos) << text;
}

TEST_F(Process, TheCInterfaceCountsAndRejectsUnknownNames) {
  EXPECT_EQ(stand_in_fail_call("cuMemAlloc", 2, CUDA_ERROR_UNKNOWN), 0);
  CUdeviceptr segment = new_segment();
  EXPECT_EQ(stand_in_can_access(0, segment, kPage) - stand_in_can_access(1, segment, kPage), 1);
  expect(cuMemAlloc(&segment, 1), 999);
  EXPECT_EQ(stand_in_calls("cuMemAlloc"), 2);
  EXPECT_EQ(stand_in_held_bytes(0), kPage);
  EXPECT_EQ(stand_in_outstanding("segments"), 1);
  EXPECT_EQ(stand_in_calls("cuMemAllocate"), -1);
  EXPECT_EQ(stand_in_fail_call("cuMemAlloc", 0, CUDA_ERROR_UNKNOWN), -1);
  EXPECT_EQ(stand_in_outstanding("pages"), -1);
  EXPECT_EQ(stand_in_is_initialised(), 1);
  reset();
  EXPECT_EQ(stand_in_is_initialised(), 0);
}

TEST_F(Process, ThePluginWorksDuringACaptureAndLeavesTheThreadAsItWas) {
  const std::uint64_t before = plugin_allocations();
  ok(cuStreamBeginCapture(new_stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_EQ(plugin_malloc(Config{}.memory + 1, 1, nullptr), nullptr);
  void* const pointer = plugin_malloc(kPage, 1, nullptr);
  EXPECT_EQ(std::pair(held_bytes(1), plugin_live_bytes()), std::pair(kPage, kPage));
  plugin_free(pointer, kPage, 1, nullptr);
  EXPECT_EQ(held_bytes(1) + plugin_live_bytes(), 0U);
  EXPECT_EQ(plugin_allocations(), before + 1);
  CUdevice device = -1;
  ok(cuCtxGetDevice(&device));
  EXPECT_EQ(device, 0);
  expect(cuMemFree(0), 900, "capture");
}

TEST(Defaults, LosePeersAndVirtualMemoryByTheirSwitches) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_features = [](const char* variable) {
    setenv("STAND_IN_DEVICES", "2", 1);
    setenv(variable, "1", 1);
    int peers = 0;
    int mapping = 0;
    cuInit(0);
    cuDeviceCanAccessPeer(&peers, 0, 1);
    cuDeviceGetAttribute(&mapping, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0);
    std::exit(10 * peers + mapping);
  };
  EXPECT_EXIT(exit_with_features("STAND_IN_NO_PEERS"), ExitedWithCode(1), "");
  EXPECT_EXIT(exit_with_features("STAND_IN_NO_VIRTUAL_MEMORY"), ExitedWithCode(10), "");
}

TEST(Defaults, ComeFromTheEnvironmentUntilTheFirstReset) {
  // This style runs the statement in a new process, where nothing has been reset.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_devices_plus_pages = [] {
    setenv("STAND_IN_DEVICES", "3", 1);
    setenv("STAND_IN_MEMORY_MIB", "80", 1);
    int devices = 0;
    std::size_t bytes = 0;
    cuInit(0);
    cuDeviceGetCount(&devices);
    cuDeviceTotalMem(&bytes, 0);
    std::exit(devices + static_cast<int>(bytes / kPage));
  };
  EXPECT_EXIT(exit_with_devices_plus_pages(), ExitedWithCode(43), "");
}

}  // namespace
}  // namespace stand_in::testing
