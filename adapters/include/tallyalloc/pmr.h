// std::pmr resources for host memory. They need no vendor header. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/allocator.h>

#include <cstddef>
#include <memory_resource>

namespace tally {
inline namespace v1 {
namespace detail {

class PmrResource : public std::pmr::memory_resource {
 public:
  const Allocator& allocator() const noexcept { return allocator_; }

 protected:
  PmrResource(const Allocator& allocator, Location where, void* stream)
      : allocator_(allocator), where_(where), stream_(stream) {}

 private:
  // The standard allows no null, even for 0 bytes.
  void* do_allocate(std::size_t size, std::size_t alignment) override {
    void* block = nullptr;
    check(tally_allocator_allocate(allocator_.get(), &block, size != 0 ? size : 1, alignment,
                                   where_.type, where_.index, stream_));
    return block;
  }

  void do_deallocate(void* block, std::size_t /*size*/, std::size_t /*alignment*/) override {
    print_failure(tally_allocator_deallocate(allocator_.get(), block, where_.type, where_.index,
                                             TALLY_OWN_STREAM));
  }

  // A container that takes over another's blocks goes on to copy from them on its own stream.
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
#if defined(__GXX_RTTI)
    const auto* const ours = dynamic_cast<const PmrResource*>(&other);
    return ours != nullptr && ours->allocator_ == allocator_ &&
           ours->where_.index == where_.index && ours->stream_ == stream_;
#else
    return this == &other;
#endif
  }

  Allocator allocator_;
  Location where_;
  void* stream_;
};

}  // namespace detail

/// Ordinary host memory. It takes no GPU and no driver.
class HostResource : public detail::PmrResource {
 public:
  HostResource() : HostResource(Allocator::process()) {}
  explicit HostResource(const Allocator& allocator)
      : PmrResource(allocator, Location::host(), nullptr) {}
};

/// Pinned host memory, for copies on `stream`. A freed block is not reused until the work queued on
/// that stream has ended. The stream must exist until the last free.
class PinnedResource : public detail::PmrResource {
 public:
  explicit PinnedResource(StreamRef stream = nullptr,
                          const Allocator& allocator = Allocator::process())
      : PmrResource(allocator, Location::pinned(), stream.get()) {}
};

}  // namespace v1
}  // namespace tally
