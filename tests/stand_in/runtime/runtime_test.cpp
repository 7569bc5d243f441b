#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>

#include "tests/stand_in/fixture.h"

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc chooses these names
extern "C" unsigned int __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t);
extern "C" cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*);
// NOLINTEND(bugprone-reserved-identifier)

namespace stand_in::testing {
namespace {

class Runtime : public StandIn {
 protected:
  void SetUp() override {
    reset({.devices = 2});
    cudaGetLastError();
  }
};

void gives(cudaError_t error, cudaError_t expected, std::string_view tags = "",
           int line = __builtin_LINE()) {
  expect(static_cast<CUresult>(error), expected, tags, line);
}

void works(cudaError_t error, int line = __builtin_LINE()) {
  gives(error, cudaSuccess, "", line);
}

std::uint8_t* device_bytes() {
  void* pointer = nullptr;
  works(cudaMalloc(&pointer, kPage));
  return static_cast<std::uint8_t*>(pointer);
}

std::uint8_t* pinned_page() {
  void* pointer = nullptr;
  works(cudaHostAlloc(&pointer, kPage, 0));
  return static_cast<std::uint8_t*>(pointer);
}

cudaMemoryType type_of(const void* pointer) {
  cudaPointerAttributes attributes{};
  works(cudaPointerGetAttributes(&attributes, pointer));
  return attributes.type;
}

cudaError_t launch(cudaStream_t stream, dim3 grid = {}) {
  static const char kStub = 0;
  return cudaLaunchKernel(&kStub, grid, {}, nullptr, 0, stream);
}

TEST_F(Runtime, ContextsAppearOnlyWhenACallNeedsOne) {
  int device = -1;
  cudaDeviceProp prop{};
  works(cudaGetDevice(&device));
  EXPECT_EQ(device, 0);
  works(cudaGetDeviceProperties(&prop, 0));
  EXPECT_EQ(prop.totalGlobalMem, Config{}.memory);
  works(cudaSetDevice(1));
  EXPECT_TRUE(ever_had_context(1));
  device_bytes();
  EXPECT_EQ(held_bytes(1), kPage);
  EXPECT_FALSE(ever_had_context(0));
  std::thread([] { works(cudaFree(nullptr)); }).join();
  EXPECT_TRUE(ever_had_context(0));
}

TEST_F(Runtime, ItFollowsTheDriversContextAndKeepsItsOwnReference) {
  ok(cuInit(0));
  use_device(1);
  const std::uint64_t before = total_calls();
  int device = -1;
  works(cudaGetDevice(&device));
  EXPECT_EQ(device, 1);
  EXPECT_EQ(total_calls(), before);
  device_bytes();
  ok(cuDevicePrimaryCtxRelease(1));
  expect(cuDevicePrimaryCtxRelease(1), 201, "context");
  EXPECT_EQ(held_bytes(1), kPage);
}

TEST_F(Runtime, TheLastErrorIsPerThreadAndReadOnce) {
  gives(cudaSetDevice(2), cudaErrorInvalidDevice);
  works(cudaSetDevice(0));
  std::thread([] { works(cudaGetLastError()); }).join();
  gives(cudaPeekAtLastError(), cudaErrorInvalidDevice);
  EXPECT_STREQ(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice");
  works(launch(nullptr));
  gives(cudaStreamQuery(nullptr), cudaErrorNotReady);
  works(cudaGetLastError());
}

TEST_F(Runtime, WhatIsNotModelledSaysSo) {
  void* pointer = nullptr;
  int value = 0;
  gives(cudaMallocAsync(&pointer, 1, nullptr), cudaErrorNotSupported);
  gives(cudaDeviceGetAttribute(&value, cudaDevAttrMaxTexture1DWidth, 0), cudaErrorNotSupported);
  cudaDriverEntryPointQueryResult status{};
  works(cudaGetDriverEntryPointByVersion("cuMulticastCreate", &pointer, 12030, 0, &status));
  EXPECT_EQ(status, cudaDriverEntryPointSymbolNotFound);
  works(cudaGetDriverEntryPointByVersion("cuMemAlloc", &pointer, 12000, 0, &status));
  EXPECT_EQ(pointer, reinterpret_cast<void*>(&cuMemAlloc));
}

TEST_F(Runtime, CopiesAndFillsStayPendingAndRace) {
  std::uint8_t* const device = device_bytes();
  std::uint8_t* const host = pinned_page();
  CUstream stream = new_stream();
  works(cudaMemsetAsync(device + 1, 7, 5, stream));
  works(cudaMemcpyAsync(host, device, 8, cudaMemcpyDefault, stream));
  EXPECT_EQ(host[1], 0);
  gives(cudaMemsetAsync(host, 0, 1, new_stream()), cudaSuccess, "race");
  works(cudaStreamSynchronize(stream));
  EXPECT_EQ(std::vector(host, host + 7), (std::vector<std::uint8_t>{0, 7, 7, 7, 7, 7, 0}));
}

TEST_F(Runtime, PageableMemoryIsCopiedInEveryDirection) {
  using Four = std::array<std::uint8_t, 4>;
  const Four source{1, 2, 3, 4};
  Four result{};
  std::uint8_t* const device = device_bytes();
  works(cudaMemcpy2DAsync(device, 3, source.data(), 2, 1, 2, cudaMemcpyDefault, nullptr));
  works(cudaMemcpy(result.data(), device, 4, cudaMemcpyDeviceToHost));
  EXPECT_EQ(result, (Four{1, 0, 0, 3}));
  works(cudaMemcpy(result.data(), source.data(), 4, cudaMemcpyHostToHost));
  EXPECT_EQ(result, source);
  works(cudaFree(device));
  gives(cudaMemcpy(result.data(), device, 4, cudaMemcpyDefault), cudaErrorInvalidValue, "access");
}

TEST_F(Runtime, OnlyAPeerCopyReachesAnotherDevicesUngrantedVirtualMemory) {
  std::uint8_t* const segment = device_bytes();
  std::uint8_t* const page = &byte_at(map_page());
  works(cudaSetDevice(1));
  std::uint8_t* const source = device_bytes();
  works(cudaMemset(source, 7, 2));
  works(cudaMemcpyAsync(segment, source, 1, cudaMemcpyDeviceToDevice, nullptr));
  works(cudaDeviceEnablePeerAccess(0, 0));
  gives(cudaMemcpyAsync(page, source, 1, cudaMemcpyDeviceToDevice, nullptr), cudaErrorInvalidValue,
        "access");
  works(cudaMemcpyPeerAsync(page, 0, source, 1, 1, nullptr));
  ok(grant(reinterpret_cast<CUdeviceptr>(page), kPage, 1));
  works(cudaMemcpyAsync(page + 1, source, 1, cudaMemcpyDefault, nullptr));
  works(cudaDeviceSynchronize());
  EXPECT_EQ(std::tuple(segment[0], page[0], page[1]), std::tuple(7, 7, 7));
}

TEST_F(Runtime, FreeWaitsForItsOwnDeviceButNotForAPeer) {
  std::uint8_t* const own = device_bytes();
  std::uint8_t* const lent = device_bytes();
  works(cudaMemsetAsync(own, 0, 1, new_stream()));
  works(cudaFree(own));
  works(cudaSetDevice(1));
  works(cudaMemcpyAsync(device_bytes(), lent, 1, cudaMemcpyDefault, nullptr));
  gives(cudaFree(lent), cudaSuccess, "in-use");
}

TEST_F(Runtime, RegisteredMemoryIsPinnedUntilItIsUnregistered) {
  std::array<std::uint8_t, 16> host{};
  EXPECT_EQ(type_of(pinned_page() + 1), cudaMemoryTypeHost);
  EXPECT_EQ(type_of(&byte_at(map_page())), cudaMemoryTypeDevice);
  works(cudaHostRegister(host.data(), host.size(), 0));
  EXPECT_EQ(type_of(&host[1]), cudaMemoryTypeHost);
  gives(cudaHostRegister(&host[1], 1, 0), cudaErrorHostMemoryAlreadyRegistered);
  gives(cudaFreeHost(host.data()), cudaErrorInvalidValue, "dead-handle");
  works(cudaMemsetAsync(&host[1], 7, 1, nullptr));
  EXPECT_EQ(host[1], 0);
  works(cudaHostUnregister(host.data()));
  EXPECT_EQ(host[1], 7);
  EXPECT_EQ(type_of(host.data()), cudaMemoryTypeUnregistered);
  gives(cudaHostUnregister(host.data()), cudaErrorHostMemoryNotRegistered, "dead-handle");
}

TEST_F(Runtime, OnlyFinishedTimingEventsHaveAnElapsedTime) {
  cudaEvent_t first = nullptr;
  cudaEvent_t second = nullptr;
  float time = -1;
  works(cudaEventCreate(&first));
  works(cudaEventCreate(&second));
  works(cudaEventRecord(first));
  gives(cudaEventElapsedTime(&time, first, second), cudaErrorInvalidResourceHandle, "event");
  gives(cudaEventElapsedTime(&time, first, mark(nullptr)), cudaErrorInvalidResourceHandle, "event");
  works(launch(nullptr));
  works(cudaEventRecord(second));
  gives(cudaEventElapsedTime(&time, first, second), cudaErrorNotReady);
  works(cudaEventSynchronize(second));
  works(cudaEventElapsedTime(&time, first, second));
  EXPECT_GT(time, 0);
}

TEST_F(Runtime, PrioritiesAreClampedToTheirRange) {
  int greatest = 0;
  int priority = 0;
  cudaStream_t stream = nullptr;
  works(cudaDeviceGetStreamPriorityRange(nullptr, &greatest));
  works(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, -100));
  works(cudaStreamGetPriority(stream, &priority));
  EXPECT_LT(greatest, 0);
  EXPECT_EQ(priority, greatest);
}

TEST_F(Runtime, AKernelNeedsAShapeAndAStreamOfTheCurrentDevice) {
  gives(launch(nullptr, dim3{0}), cudaErrorInvalidConfiguration);
  works(cudaSetDevice(0));
  CUstream stream = new_stream();
  works(cudaSetDevice(1));
  gives(launch(stream), cudaErrorInvalidResourceHandle, "context");
  EXPECT_EQ(__cudaPushCallConfiguration(dim3{3}, {}, 0, stream), 0U);
  dim3 grid;
  dim3 block;
  std::size_t shared = 0;
  cudaStream_t popped = nullptr;
  works(__cudaPopCallConfiguration(&grid, &block, &shared, static_cast<void*>(&popped)));
  EXPECT_EQ(std::pair(grid.x, popped), std::pair(3U, stream));
  gives(__cudaPopCallConfiguration(&grid, &block, &shared, static_cast<void*>(&popped)),
        cudaErrorMissingConfiguration);
}

TEST_F(Runtime, HostFunctionsRunInOrderAndMayNotCallCuda) {
  std::string order;
  works(cudaLaunchHostFunc(
      nullptr, [](void* text) { *static_cast<std::string*>(text) += "first "; }, &order));
  works(cudaStreamAddCallback(
      nullptr,
      [](cudaStream_t, cudaError_t, void* text) {
        *static_cast<std::string*>(text) += cudaGetErrorName(cudaFree(nullptr));
      },
      &order, 0));
  EXPECT_EQ(order, "");
  gives(cudaDeviceSynchronize(), cudaSuccess, "callback");
  EXPECT_EQ(order, "first cudaErrorNotPermitted");
}

TEST_F(Runtime, EachCaptureHasItsOwnIdAndReplaysItsCopies) {
  std::uint8_t* const from = device_bytes();
  std::uint8_t* const to = pinned_page();
  CUstream stream = new_stream();
  unsigned long long previous = 0;
  for (const std::size_t copies : {0U, 1U}) {
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t exec = nullptr;
    std::size_t nodes = 9;
    works(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    works(cudaStreamGetCaptureInfo(stream, &status, &id));
    EXPECT_EQ(status, cudaStreamCaptureStatusActive);
    EXPECT_NE(std::exchange(previous, id), id);
    works(cudaMemcpyAsync(to, from, copies, cudaMemcpyDeviceToHost, stream));
    works(cudaStreamEndCapture(stream, &graph));
    works(cudaGraphGetNodes(graph, nullptr, &nodes));
    EXPECT_EQ(nodes, copies);
    works(cudaGraphInstantiateWithFlags(&exec, graph, cudaGraphInstantiateFlagAutoFreeOnLaunch));
    works(cudaMemsetAsync(from, 7, 1, stream));
    works(cudaGraphLaunch(exec, stream));
    works(cudaStreamSynchronize(stream));
    EXPECT_EQ(to[0], 7 * copies);
  }
}

TEST_F(Runtime, CaptureModesBarItsUnsafeCalls) {
  void* pointer = device_bytes();
  works(cudaStreamBeginCapture(new_stream(), cudaStreamCaptureModeGlobal));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  works(cudaThreadExchangeStreamCaptureMode(&mode));
  works(cudaFree(device_bytes()));
  works(cudaThreadExchangeStreamCaptureMode(&mode));
  gives(cudaFree(pointer), cudaErrorStreamCaptureUnsupported, "capture");
}

TEST_F(Runtime, ItWorksDuringExitButNotAfterAFork) {
  static void* pointer = nullptr;
  const auto free_at_exit = [] {
    reset();
    std::atexit([] { _exit(cudaFree(pointer) == cudaSuccess && held_bytes(0) == 0 ? 5 : 6); });
    cudaMalloc(&pointer, 1);
    std::exit(0);
  };
  EXPECT_EXIT(free_at_exit(), ::testing::ExitedWithCode(5), "");
  pointer = device_bytes();
  EXPECT_EXIT(cudaFree(pointer), ::testing::ExitedWithCode(kForkStatus), "fork");
}

}  // namespace
}  // namespace stand_in::testing
