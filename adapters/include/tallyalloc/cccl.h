// A memory resource for CCCL 3.0 and later, and for RMM 26.06 and later. C++17. See docs/cpp.md.
#pragma once

// CCCL 3.0 hides its resources without this.
#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <cuda_runtime_api.h>
#include <tallyalloc/detail/runtime.h>

#include <cstddef>
#include <cuda/memory_resource>
#include <string>

#if __has_include(<cuda/stream>)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

namespace tally {
inline namespace v1 {

/// Memory of the device that is current at each allocation. It keeps its allocator alive, and two
/// are equal if they have the same one. An allocation throws BadAlloc or Failure.
class DeviceResource {
 public:
  DeviceResource() : allocator_(Allocator::process()) {}
  explicit DeviceResource(const Allocator& allocator) noexcept : allocator_(allocator) {}

  // ---- As CCCL 3.1 and later name them ----

  [[nodiscard]] TALLY_DETAIL_READS_STREAM void* allocate(::cuda::stream_ref stream,
                                                         std::size_t size,
                                                         std::size_t alignment = kAlignment) const {
    return allocator_.allocate(size, detail::current_gpu<detail::CudaRuntime>(), stream.get(),
                               alignment);
  }

  /// The caller has ordered `stream` after the block's own, if that is another.
  TALLY_DETAIL_READS_STREAM void deallocate(::cuda::stream_ref stream, void* block,
                                            std::size_t /*size*/,
                                            std::size_t /*alignment*/ = kAlignment) const noexcept {
    detail::print_failure(tally_allocator_deallocate(allocator_.get(), block, TALLY_ALL, TALLY_ALL,
                                                     StreamRef(stream.get()).get()));
  }

  /// Ready for any stream. A cached block may still be in use on the legacy default stream, so this
  /// waits for that.
  [[nodiscard]] void* allocate_sync(std::size_t size, std::size_t alignment = kAlignment) const {
    void* const block = allocate(::cuda::stream_ref(cudaStreamLegacy), size, alignment);
    const cudaError_t status =
        block != nullptr ? cudaStreamSynchronize(cudaStreamLegacy) : cudaSuccess;
    if (status == cudaSuccess) return block;
    deallocate_sync(block, size);
    throw Failure(TALLY_DRIVER_ERROR,
                  std::string("cannot wait for the default stream: ") + cudaGetErrorString(status));
  }

  /// The caller has seen the block's work on other streams end.
  void deallocate_sync(void* block, std::size_t size,
                       std::size_t /*alignment*/ = kAlignment) const noexcept {
    deallocate(::cuda::stream_ref(cudaStreamLegacy), block, size);
  }

  // ---- As CCCL 3.0 names them ----

  [[nodiscard]] TALLY_DETAIL_READS_STREAM void* allocate_async(std::size_t size,
                                                               std::size_t alignment,
                                                               ::cuda::stream_ref stream) const {
    return allocate(stream, size, alignment);
  }

  TALLY_DETAIL_READS_STREAM void deallocate_async(void* block, std::size_t size,
                                                  std::size_t alignment,
                                                  ::cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, size, alignment);
  }

  [[nodiscard]] void* allocate(std::size_t size, std::size_t alignment = kAlignment) const {
    return allocate_sync(size, alignment);
  }

  void deallocate(void* block, std::size_t size,
                  std::size_t alignment = kAlignment) const noexcept {
    deallocate_sync(block, size, alignment);
  }

  const Allocator& allocator() const noexcept { return allocator_; }

  friend bool operator==(const DeviceResource& a, const DeviceResource& b) noexcept {
    return a.allocator_ == b.allocator_;
  }
  friend bool operator!=(const DeviceResource& a, const DeviceResource& b) noexcept {
    return !(a == b);
  }
  friend void get_property(const DeviceResource&, ::cuda::mr::device_accessible) noexcept {}

 private:
  static constexpr std::size_t kAlignment = 256;  // cudaMalloc's

  Allocator allocator_;
};

}  // namespace v1
}  // namespace tally
