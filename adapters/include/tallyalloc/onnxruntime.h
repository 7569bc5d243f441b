// An allocator for the C++ API of ONNX Runtime 1.23 and later. C++17. See docs/runtimes.md.
#pragma once

#include <onnxruntime_cxx_api.h>
#include <tallyalloc/allocator.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

static_assert(ORT_API_VERSION >= 23, "tallyalloc needs ONNX Runtime 1.23 or later");

namespace tally {
inline namespace v1 {

/// Give its address to Ort::Env::RegisterAllocator. It must outlive that Env, and all its values.
///
/// ONNX Runtime names no stream in a free, nor in most allocations, and it frees a block while its
/// kernels are still queued. So every block is ordered on one stream, and the CUDA provider has to
/// be given stream() as its `user_compute_stream`.
class OnnxAllocator : public OrtAllocator {
 public:
  static OnnxAllocator host(const Allocator& allocator = Allocator::process()) {
    return {
        allocator, Location::host(), nullptr, {"Cpu", OrtDeviceAllocator, 0, OrtMemTypeDefault}};
  }

  static OnnxAllocator cuda(int device, StreamRef stream,
                            const Allocator& allocator = Allocator::process()) {
    return {allocator,
            Location::cuda(device),
            stream.get(),
            {"Cuda", OrtDeviceAllocator, device, OrtMemTypeDefault}};
  }

  /// For copies to and from that GPU.
  static OnnxAllocator pinned(int device, StreamRef stream,
                              const Allocator& allocator = Allocator::process()) {
    return {allocator,
            Location::pinned(),
            stream.get(),
            {"CudaPinned", OrtDeviceAllocator, device, OrtMemTypeCPUOutput}};
  }

  OnnxAllocator(const OnnxAllocator&) = delete;
  OnnxAllocator& operator=(const OnnxAllocator&) = delete;

  /// Never null, which the provider would take for "make your own": that is cudaStreamLegacy here.
  void* stream() const noexcept { return explicit_handle(stream_); }
  const Allocator& allocator() const noexcept { return allocator_; }

 private:
  /// Its quantized CPU kernels read up to 30 bytes past a block, so its own allocator adds those.
  static constexpr std::size_t kHostPadding = 32;

  OnnxAllocator(const Allocator& allocator, Location where, void* stream, Ort::MemoryInfo info)
      : OrtAllocator{},
        allocator_(allocator),
        where_(where),
        stream_(stream),
        info_(std::move(info)) {
    version = ORT_API_VERSION;
    Alloc = Reserve = allocate;
    if (where.type == TALLY_CUDA) AllocOnStream = allocate_on_stream;
    Free = [](OrtAllocator* base, void* block) {
      const OnnxAllocator& self = of(base);
      detail::print_failure(tally_allocator_deallocate(
          self.allocator_.get(), block, self.where_.type, self.where_.index, TALLY_OWN_STREAM));
      // The last session has gone. ONNX Runtime's own arena would go with it.
      if (block != nullptr && --self.live_ == 0 && self.where_.type == TALLY_CUDA) {
        detail::print_failure(
            tally_allocator_trim(self.allocator_.get(), TALLY_CUDA, self.where_.index));
      }
    };
    Info = [](const OrtAllocator* base) -> const OrtMemoryInfo* { return of(base).info_; };
  }

  static const OnnxAllocator& of(const OrtAllocator* base) {
    return *static_cast<const OnnxAllocator*>(base);
  }

  static void* explicit_handle(void* stream) noexcept {
    return stream != nullptr ? stream : reinterpret_cast<void*>(std::uintptr_t{1});
  }

  // ONNX Runtime's own allocators throw too. The call that needed the memory then fails.
  static void* allocate(OrtAllocator* base, std::size_t size) {
    const OnnxAllocator& self = of(base);
    if (self.where_.type == TALLY_CPU && size != 0 && size < SIZE_MAX - kHostPadding) {
      size += kHostPadding;
    }
    void* block = nullptr;
    detail::check(tally_allocator_allocate(self.allocator_.get(), &block, size, 0, self.where_.type,
                                           self.where_.index, self.stream_));
    if (block != nullptr) ++self.live_;
    return block;
  }

  // A provider on another stream would have its blocks reused too early, with no sign of it.
  static void* allocate_on_stream(OrtAllocator* base, std::size_t size, OrtSyncStream* stream) {
    if (stream != nullptr &&
        explicit_handle(Ort::GetApi().SyncStream_GetHandle(stream)) != of(base).stream()) {
      throw Failure(TALLY_INVALID_ARGUMENT,
                    "the CUDA provider runs on another stream than tally::OnnxAllocator: set its "
                    "user_compute_stream to the allocator's stream()");
    }
    return allocate(base, size);
  }

  Allocator allocator_;
  Location where_;
  void* stream_;
  Ort::MemoryInfo info_;
  mutable std::atomic<std::size_t> live_{0};
};

}  // namespace v1
}  // namespace tally
