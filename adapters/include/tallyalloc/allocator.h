// An allocator instance, and the types that the C++ adapters share. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/instance.h>

#include <cstddef>
#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

// What a null stream means depends on how a file is compiled. The functions that read one get
// another name to link by under each meaning, so that a program may have files of both kinds.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(HIP_API_PER_THREAD_DEFAULT_STREAM)
#define TALLY_DETAIL_NULL_STREAM 2
#define TALLY_DETAIL_READS_STREAM __attribute__((abi_tag("per_thread")))
#else
#define TALLY_DETAIL_NULL_STREAM 0
#define TALLY_DETAIL_READS_STREAM
#endif

namespace tally {
// This keeps the public classes apart from the library's own of the same names.
inline namespace v1 {

/// A request did not fit. The message says what was held.
class BadAlloc : public std::bad_alloc {
 public:
  explicit BadAlloc(const char* message) : message_(std::make_shared<std::string>(message)) {}
  BadAlloc(const BadAlloc&) = default;
  BadAlloc& operator=(const BadAlloc&) = default;
  const char* what() const noexcept override { return message_->c_str(); }

 private:
  std::shared_ptr<const std::string> message_;  // so that a copy cannot throw
};

/// Any other failure.
class Failure : public std::runtime_error {
 public:
  Failure(tally_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  tally_status status() const noexcept { return status_; }

 private:
  tally_status status_;
};

namespace detail {

[[noreturn]] inline void raise(tally_status status) {
  if (status == TALLY_OUT_OF_MEMORY) throw BadAlloc(tally_last_error());
  throw Failure(status, tally_last_error());
}

inline void check(tally_status status) {
  if (status != TALLY_OK) raise(status);
}

/// For destructors, and the frees that they call.
inline void print_failure(tally_status status) noexcept {
  if (status != TALLY_OK) std::fprintf(stderr, "tallyalloc: %s\n", tally_last_error());
}

}  // namespace detail

/// A device.
struct Location {
  int type;
  int index;

  static constexpr Location cuda(int index) noexcept { return {TALLY_CUDA, index}; }
  static constexpr Location hip(int index) noexcept { return {TALLY_HIP, index}; }
  static constexpr Location host() noexcept { return {TALLY_CPU, 0}; }
  static constexpr Location pinned() noexcept { return {TALLY_CPU, TALLY_PINNED}; }
  /// For the functions that act on several devices.
  static constexpr Location all(int type = TALLY_ALL) noexcept { return {type, TALLY_ALL}; }
};

/// A cudaStream_t or hipStream_t. Null is the default stream of the file that passes it.
class StreamRef {
 public:
  TALLY_DETAIL_READS_STREAM StreamRef(void* handle) noexcept
      : handle_(handle != nullptr ? handle
                                  : reinterpret_cast<void*>(uintptr_t{TALLY_DETAIL_NULL_STREAM})) {}
  void* get() const noexcept { return handle_; }

 private:
  void* handle_;
};

/// A handle: copies share one instance, which lasts until the last of them has gone. Thread-safe.
/// A failure is thrown as BadAlloc or Failure.
class Allocator {
 public:
  /// A new instance, with its own memory, settings and ledger. Calls no driver.
  explicit Allocator(const std::string& settings = "") {
    tally_allocator* made = nullptr;
    detail::check(tally_allocator_create(&made, settings.c_str()));
    instance_.reset(
        made, [](tally_allocator* it) { detail::print_failure(tally_allocator_destroy(it)); });
  }

  /// The instance that the C API, PyTorch and CuPy share.
  static Allocator process() {
    tally_allocator* shared = nullptr;
    detail::check(tally_process_allocator(&shared));
    return borrow(shared);
  }

  /// A handle that does not keep the instance alive.
  static Allocator borrow(tally_allocator* instance) noexcept { return {instance, Borrowed{}}; }

  // There is no move, which would leave an empty handle.
  Allocator(const Allocator&) = default;
  Allocator& operator=(const Allocator&) = default;

  /// A size of 0 gives null. `alignment` is a power of two, or 0 for the least.
  [[nodiscard]] void* allocate(std::size_t size, Location where, StreamRef stream = nullptr,
                               std::size_t alignment = 0) const {
    void* block = nullptr;
    detail::check(tally_allocator_allocate(get(), &block, size, alignment, where.type, where.index,
                                           stream.get()));
    return block;
  }

  /// Frees behind the work queued on the stream that the block was allocated on.
  void deallocate(void* block) const {
    detail::check(tally_allocator_deallocate(get(), block, TALLY_ALL, TALLY_ALL, TALLY_OWN_STREAM));
  }

  /// Frees behind `stream`, which the caller has ordered after the block's own.
  void deallocate(void* block, StreamRef stream) const {
    detail::check(tally_allocator_deallocate(get(), block, TALLY_ALL, TALLY_ALL, stream.get()));
  }

  /// Delays the reuse of the block that holds `pointer` until `stream` has passed its free.
  void record_stream(void* pointer, StreamRef stream) const {
    detail::check(tally_allocator_record_stream(get(), pointer, stream.get()));
  }

  /// Takes `size` contiguous bytes from the driver now, so that later requests on `stream` find
  /// them cached.
  void reserve(std::size_t size, Location where, StreamRef stream = nullptr) const {
    detail::check(tally_allocator_reserve(get(), size, where.type, where.index, stream.get()));
  }

  /// Waits for the known streams, and returns all idle memory.
  void release(Location where = Location::all()) const {
    detail::check(tally_allocator_release(get(), where.type, where.index));
  }

  void configure(const std::string& settings) const {
    detail::check(tally_allocator_configure(get(), settings.c_str()));
  }

  /// Lets the GPU `device` reach the blocks on the GPU of its type whose index is `peer`.
  void enable_peer(Location device, int peer) const {
    detail::check(tally_allocator_enable_peer(get(), device.type, device.index, peer));
  }

  // These three give the bytes moved. A null region means all memory. See docs/pausing.md.
  uint64_t pause(const char* region = nullptr, bool keep = true) const {
    uint64_t moved = 0;
    detail::check(tally_allocator_pause(get(), region, keep ? 1 : 0, &moved));
    return moved;
  }
  uint64_t resume(const char* region = nullptr) const {
    uint64_t moved = 0;
    detail::check(tally_allocator_resume(get(), region, &moved));
    return moved;
  }
  uint64_t bring_back() const {
    uint64_t moved = 0;
    detail::check(tally_allocator_bring_back(get(), &moved));
    return moved;
  }

  tally_figures figures(Location where = Location::all()) const {
    tally_figures now{};
    detail::check(tally_allocator_get_figures(get(), where.type, where.index, &now, sizeof now));
    return now;
  }

  tally_allocator* get() const noexcept { return instance_.get(); }

  friend bool operator==(const Allocator& a, const Allocator& b) noexcept {
    return a.get() == b.get();
  }
  friend bool operator!=(const Allocator& a, const Allocator& b) noexcept { return !(a == b); }

 private:
  struct Borrowed {};
  Allocator(tally_allocator* instance, Borrowed) noexcept
      : instance_(std::shared_ptr<void>(), instance) {}

  std::shared_ptr<tally_allocator> instance_;
};

/// A scope in which this thread's blocks go to a region, which can be paused. It nests as tags do.
class RegionScope {
 public:
  /// Throws Failure if `allocator` cannot have pages.
  explicit RegionScope(const char* name, const Allocator& allocator = Allocator::process()) {
    detail::check(tally_allocator_push_region(allocator.get(), name));
  }
  RegionScope(const RegionScope&) = delete;
  RegionScope& operator=(const RegionScope&) = delete;
  ~RegionScope() { tally_pop_tag(); }
};

}  // namespace v1
}  // namespace tally
