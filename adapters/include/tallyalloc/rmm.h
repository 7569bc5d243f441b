// A memory resource for RMM 26.06 and later, whose errors are RMM's own. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/cccl.h>

#include <rmm/error.hpp>

namespace tally {
inline namespace v1 {

/// A DeviceResource that throws rmm::out_of_memory for a request that does not fit, which is what
/// makes cuDF and Dask spill, and rmm::bad_alloc for one that fails otherwise.
class RmmResource {
 public:
  RmmResource() = default;
  explicit RmmResource(const Allocator& allocator) noexcept : resource_(allocator) {}

  [[nodiscard]] TALLY_DETAIL_READS_STREAM void* allocate(::cuda::stream_ref stream,
                                                         std::size_t size,
                                                         std::size_t alignment = kAlignment) const {
    return with_rmm_errors([&] { return resource_.allocate(stream, size, alignment); });
  }

  TALLY_DETAIL_READS_STREAM void deallocate(::cuda::stream_ref stream, void* block,
                                            std::size_t size,
                                            std::size_t alignment = kAlignment) const noexcept {
    resource_.deallocate(stream, block, size, alignment);
  }

  [[nodiscard]] void* allocate_sync(std::size_t size, std::size_t alignment = kAlignment) const {
    return with_rmm_errors([&] { return resource_.allocate_sync(size, alignment); });
  }

  void deallocate_sync(void* block, std::size_t size,
                       std::size_t alignment = kAlignment) const noexcept {
    resource_.deallocate_sync(block, size, alignment);
  }

  const Allocator& allocator() const noexcept { return resource_.allocator(); }

  friend bool operator==(const RmmResource& a, const RmmResource& b) noexcept {
    return a.resource_ == b.resource_;
  }
  friend bool operator!=(const RmmResource& a, const RmmResource& b) noexcept { return !(a == b); }
  friend void get_property(const RmmResource&, ::cuda::mr::device_accessible) noexcept {}

 private:
  static constexpr std::size_t kAlignment = 256;  // cudaMalloc's

  template <typename Allocate>
  static void* with_rmm_errors(Allocate allocate) {
    try {
      return allocate();
    } catch (const BadAlloc& error) {
      throw ::rmm::out_of_memory(error.what());
    } catch (const Failure& error) {
      throw ::rmm::bad_alloc(error.what());
    }
  }

  DeviceResource resource_;
};

}  // namespace v1
}  // namespace tally
