// An allocator for Thrust's device system, be that CUDA, HIP or the CPU. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/allocator.h>
#include <thrust/detail/execute_with_allocator.h>
#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <cstddef>
#include <limits>
#include <type_traits>

#if THRUST_DEVICE_SYSTEM == THRUST_DEVICE_SYSTEM_CPP || \
    THRUST_DEVICE_SYSTEM == THRUST_DEVICE_SYSTEM_OMP || \
    THRUST_DEVICE_SYSTEM == THRUST_DEVICE_SYSTEM_TBB
#define TALLY_DETAIL_THRUST_SYSTEM for_host
#define TALLY_DETAIL_THRUST_LOCATION Location::host()
#else
#include <tallyalloc/detail/runtime.h>
#define TALLY_DETAIL_THRUST_SYSTEM TALLY_DETAIL_VENDOR
#define TALLY_DETAIL_THRUST_LOCATION detail::current_gpu<detail::Vendor>()
#endif

namespace tally {
inline namespace v1 {
inline namespace TALLY_DETAIL_THRUST_SYSTEM {

/// Memory of the current device. A container's is ordered on the default stream, where Thrust fills
/// and copies it, and an algorithm's temporaries on the stream of its policy. It keeps its
/// allocator alive. An allocation throws BadAlloc or Failure.
template <typename T = char>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
 public:
  using pointer = thrust::device_ptr<T>;
  using size_type = std::size_t;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  using is_always_equal = std::false_type;

  template <typename U>
  struct rebind {  // NOLINT(readability-identifier-naming): Thrust's name
    using other = ThrustAllocator<U>;
  };

  ThrustAllocator() : allocator_(Allocator::process()) {}
  explicit ThrustAllocator(const Allocator& allocator) noexcept : allocator_(allocator) {}
  template <typename U>
  ThrustAllocator(const ThrustAllocator<U>& other) noexcept : allocator_(other.allocator()) {}

  // Spelled out, or nvcc would compile them for the device too.
  ThrustAllocator(const ThrustAllocator& other) noexcept : ThrustAllocator(other.allocator_) {}
  ThrustAllocator& operator=(const ThrustAllocator& other) noexcept {
    if (this != &other) allocator_ = other.allocator_;
    return *this;
  }
  ~ThrustAllocator() {}

  [[nodiscard]] pointer allocate(size_type count, StreamRef stream = nullptr) const {
    if (count > std::numeric_limits<size_type>::max() / sizeof(T)) {
      throw BadAlloc("the size of that many elements does not fit a size_t");
    }
    return pointer(static_cast<T*>(
        allocator_.allocate(count * sizeof(T), TALLY_DETAIL_THRUST_LOCATION, stream, alignof(T))));
  }

  /// Frees behind the work queued on the stream that the block was allocated on.
  void deallocate(pointer block, size_type /*count*/) const noexcept {
    detail::print_failure(tally_allocator_deallocate(allocator_.get(), block.get(), TALLY_ALL,
                                                     TALLY_ALL, TALLY_OWN_STREAM));
  }

  const Allocator& allocator() const noexcept { return allocator_; }

  template <typename U>
  bool operator==(const ThrustAllocator<U>& other) const noexcept {
    return allocator_ == other.allocator();
  }
  template <typename U>
  bool operator!=(const ThrustAllocator<U>& other) const noexcept {
    return allocator_ != other.allocator();
  }

 private:
  Allocator allocator_;
};

// Thrust does not tell an allocator which stream a policy has, and a block of one stream may still
// be in use when another gets to it. So these take over from its own get_temporary_buffer for the
// policies that have a stream and hold a ThrustAllocator, or refer to one.

template <typename T, typename U, template <typename> class System>
auto get_temporary_buffer(
    thrust::detail::execute_with_allocator<ThrustAllocator<U>, System>& policy,
    std::ptrdiff_t count)
    -> decltype(get_stream(policy), thrust::detail::get_temporary_buffer<T>(policy, count)) {
  const ThrustAllocator<T> typed(policy.get_allocator());
  return {typed.allocate(static_cast<std::size_t>(count), get_stream(policy)).get(), count};
}

template <typename T, typename U, template <typename> class System>
auto get_temporary_buffer(
    thrust::detail::execute_with_allocator<ThrustAllocator<U>&, System>& policy,
    std::ptrdiff_t count)
    -> decltype(get_stream(policy), thrust::detail::get_temporary_buffer<T>(policy, count)) {
  const ThrustAllocator<T> typed(policy.get_allocator());
  return {typed.allocate(static_cast<std::size_t>(count), get_stream(policy)).get(), count};
}

}  // namespace TALLY_DETAIL_THRUST_SYSTEM
}  // namespace v1
}  // namespace tally

#undef TALLY_DETAIL_THRUST_SYSTEM
#undef TALLY_DETAIL_THRUST_LOCATION
