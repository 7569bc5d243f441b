// An owning, stream-ordered block of bytes. It needs no vendor header. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/allocator.h>

#include <cstddef>
#include <optional>
#include <utility>

namespace tally {
inline namespace v1 {

/// Uninitialised, and ready for work on its stream. It is freed behind the work queued on that
/// stream, which must exist until then. It keeps its allocator alive.
class Buffer {
 public:
  Buffer() noexcept = default;

  Buffer(std::size_t size, Location where, StreamRef stream = nullptr,
         const Allocator& allocator = Allocator::process())
      : held_{allocator, allocator.allocate(size, where, stream), size, where, stream.get()} {}

  Buffer(Buffer&& other) noexcept : held_(std::exchange(other.held_, {})) {}
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer taken(std::move(other));
    std::swap(held_, taken.held_);
    return *this;
  }
  ~Buffer() { reset(); }

  /// Null if the size is 0.
  template <typename T = void>
  T* data() const noexcept {
    return static_cast<T*>(held_.data);
  }
  std::size_t size() const noexcept { return held_.size; }
  Location location() const noexcept { return held_.where; }
  void* stream() const noexcept { return held_.stream; }

  /// The free will go behind `stream` instead, which the caller has ordered after the present one.
  void set_stream(StreamRef stream) noexcept { held_.stream = stream.get(); }

  /// The free will go behind `stream` as well, which must exist until then.
  void record_stream(StreamRef stream) const {
    if (held_.data != nullptr) held_.allocator->record_stream(held_.data, stream);
  }

  /// Frees now, and leaves the buffer empty.
  void reset() noexcept {
    const Held old = std::exchange(held_, {});
    if (old.data == nullptr) return;
    detail::print_failure(tally_allocator_deallocate(old.allocator->get(), old.data, old.where.type,
                                                     old.where.index, old.stream));
  }

 private:
  struct Held {
    std::optional<Allocator> allocator;
    void* data = nullptr;
    std::size_t size = 0;
    Location where = Location::host();
    void* stream = nullptr;
  };

  Held held_;
};

}  // namespace v1
}  // namespace tally
