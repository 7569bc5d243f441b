// The allocator under real ONNX Runtime. Its build has no CUDA provider, so the tests make the
// calls that the provider would.
#define ORT_API_MANUAL_INIT
#include <tallyalloc/onnxruntime.h>

#include <array>

#include "tests/adapters/runtimes/on_runtime.h"

// For LeakSanitizer: ONNX Runtime makes a table of the CPUs once, and never frees it.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:cpuinfo_x86_linux_init\n";
}

namespace runtime_test {
namespace {

using tally::Location;
using tally::OnnxAllocator;

class Onnx : public OnRuntime {
 protected:
  // Only a provider can make an OrtSyncStream, so here a stream's handle stands for one.
  Onnx() {
    api_.SyncStream_GetHandle = [](OrtSyncStream* stream) noexcept -> void* { return stream; };
    Ort::InitApi(&api_);
  }

  static Ort::Value tensor(OnnxAllocator& allocator) {
    const auto size = static_cast<std::int64_t>(kBlock);
    return Ort::Value::CreateTensor<std::uint8_t>(&allocator, &size, 1);
  }

 private:
  OrtApi api_ = *OrtGetApiBase()->GetApi(ORT_API_VERSION);
};

TEST_F(Onnx, TensorsOfEachKindComeFromTheirDeviceAndGoBack) {
  const tally::Allocator ours;
  auto host = OnnxAllocator::host(ours);
  auto gpu = OnnxAllocator::cuda(0, nullptr, ours);
  auto pinned = OnnxAllocator::pinned(0, nullptr, ours);
  {
    Ort::Env env;
    for (OnnxAllocator* const it : {&host, &gpu, &pinned}) env.RegisterAllocator(it);
    const std::array tensors{tensor(host), tensor(gpu), tensor(pinned)};
    EXPECT_EQ(tensors[1].GetTensorMemoryInfo().GetDeviceType(), OrtMemoryInfoDeviceType_GPU);
    EXPECT_EQ(tensors[2].GetTensorMemoryInfo().GetDeviceMemoryType(),
              OrtDeviceMemoryType_HOST_ACCESSIBLE);
    EXPECT_EQ(ours.figures(Location::cuda(0)).requested, kBlock);
    EXPECT_GE(ours.figures(Location::host()).requested, kBlock + 30);
    EXPECT_GE(ours.figures(Location::pinned()).requested, kBlock);
  }
  EXPECT_EQ(ours.figures().allocated, 0);
  EXPECT_EQ(gpu.stream(), cudaStreamLegacy);
}

TEST_F(Onnx, ABlockThatIsFreedUnderItsKernelIsReusedOnlyBehindIt) {
  const tally::Allocator ours;
  cudaStream_t stream = new_stream();
  auto gpu = OnnxAllocator::cuda(0, stream, ours);
  void* const block = gpu.Alloc(&gpu, kBlock);
  touch(stream, block);
  gpu.Free(&gpu, block);

  void* const beside = ours.allocate(kBlock, Location::cuda(0), new_stream());
  EXPECT_NE(beside, block);
  EXPECT_EQ(gpu.AllocOnStream(&gpu, kBlock, reinterpret_cast<OrtSyncStream*>(stream)), block);
  gpu.Free(&gpu, block);
  ours.deallocate(beside);
}

TEST_F(Onnx, AProviderOnAnotherStreamIsRefused) {
  auto gpu = OnnxAllocator::cuda(0, new_stream(), tally::Allocator());
  auto* const other = reinterpret_cast<OrtSyncStream*>(new_stream());
  EXPECT_THAT([&] { gpu.AllocOnStream(&gpu, kBlock, other); },
              testing::ThrowsMessage<tally::Failure>(testing::HasSubstr("user_compute_stream")));
}

TEST_F(Onnx, OutOfMemoryFailsTheCallWithOurMessage) {
  auto gpu = OnnxAllocator::cuda(0, nullptr, tally::Allocator("limit=2MiB"));
  EXPECT_THAT([&] { tensor(gpu); },
              testing::ThrowsMessage<Ort::Exception>(testing::HasSubstr("CUDA out of memory")));
}

}  // namespace
}  // namespace runtime_test
