// In place of cub::CachingDeviceAllocator, or of hipCUB's in a file that is compiled for AMD.
// It needs the vendor's runtime, but not CUB. C++17. See docs/cpp.md.
#pragma once

#include <tallyalloc/detail/runtime.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace tally {
inline namespace v1 {
inline namespace TALLY_DETAIL_VENDOR {

/// Requests are not rounded up to bins, so the three arguments that describe those have no effect.
/// After a failure, tally_last_error has the cause.
class CachingDeviceAllocator {
  using Status = detail::Vendor::Status;
  using Stream = detail::Vendor::Stream;
  static constexpr int kType = detail::Vendor::kType;

 public:
  static constexpr unsigned int INVALID_BIN = static_cast<unsigned int>(-1);
  static constexpr std::size_t INVALID_SIZE = static_cast<std::size_t>(-1);
  static constexpr int INVALID_DEVICE_ORDINAL = -1;

  struct TotalBytes {
    std::size_t free = 0;
    std::size_t live = 0;
  };
  using GpuCachedBytes = std::map<int, TotalBytes>;

  /// Reads like a GpuCachedBytes that is always up to date.
  class CachedBytes {
   public:
    struct End {};
    /// Walks the figures as they were at begin().
    class Iterator {
     public:
      explicit Iterator(GpuCachedBytes all)
          : all_(std::make_shared<GpuCachedBytes>(std::move(all))), at_(all_->begin()) {}
      GpuCachedBytes::value_type& operator*() const { return *at_; }
      GpuCachedBytes::value_type* operator->() const { return &*at_; }
      Iterator& operator++() {
        ++at_;
        return *this;
      }
      bool operator==(End) const { return at_ == all_->end(); }
      bool operator!=(End) const { return at_ != all_->end(); }

     private:
      std::shared_ptr<GpuCachedBytes> all_;
      GpuCachedBytes::iterator at_;
    };

    // A copy would go on changing, which CUB's does not. Copy to a GpuCachedBytes instead.
    CachedBytes(const CachedBytes&) = delete;
    CachedBytes& operator=(const CachedBytes&) = delete;

    TotalBytes operator[](int device) const {
      if (device < 0) return {};
      const tally_figures now = allocator_.figures({kType, device});
      return {now.reserved - now.allocated, now.allocated};
    }
    TotalBytes at(int device) const { return GpuCachedBytes(*this).at(device); }
    Iterator begin() const { return Iterator(*this); }
    End end() const { return {}; }

    /// The devices that have been used.
    operator GpuCachedBytes() const {
      GpuCachedBytes all;
      int count = 0;
      if (detail::Vendor::count_devices(&count) != detail::Vendor::kSuccess) return all;
      for (int device = 0; device < count; ++device) {
        const tally_figures now = allocator_.figures({kType, device});
        if (now.peak_reserved > 0) all[device] = {now.reserved - now.allocated, now.allocated};
      }
      return all;
    }

   private:
    friend class CachingDeviceAllocator;
    explicit CachedBytes(const Allocator& allocator) : allocator_(allocator) {}
    const Allocator& allocator_;
  };

  /// These two make an instance of their own, and call no driver. With `skip` that is never
  /// destroyed. They throw Failure if TALLYALLOC_CONF is bad.
  CachingDeviceAllocator(unsigned int growth, unsigned int least_bin = 1,
                         unsigned int most_bin = INVALID_BIN, std::size_t limit = INVALID_SIZE,
                         bool skip = false)
      : bin_growth(growth),
        min_bin(least_bin),
        max_bin(most_bin),
        skip_cleanup(skip),
        limit_(limit),
        allocator_(make_instance(limit, skip)) {}

  CachingDeviceAllocator(bool skip = false, bool debugging = false)
      : CachingDeviceAllocator(8, 3, 7, (std::size_t{6} << 20) - 1, skip) {
    debug = debugging;
  }

  /// Serves from `shared`, such as Allocator::process(), and leaves its settings as they are.
  explicit CachingDeviceAllocator(const Allocator& shared) : allocator_(shared) {}

  CachingDeviceAllocator(const CachingDeviceAllocator&) = delete;
  CachingDeviceAllocator& operator=(const CachingDeviceAllocator&) = delete;
  virtual ~CachingDeviceAllocator() = default;

  /// The most idle bytes to keep on each device.
  Status SetMaxCachedBytes(std::size_t limit) {
    const std::lock_guard<std::mutex> guard(limit_mutex_);
    const tally_status status = tally_allocator_configure(allocator_.get(), setting(limit).c_str());
    if (status == TALLY_OK) limit_ = limit;
    return translate(status);
  }

  /// Even 0 bytes give a block, since CUB's algorithms take null as a question for the size.
  TALLY_DETAIL_READS_STREAM Status DeviceAllocate(int device, void** d_ptr, std::size_t bytes,
                                                  Stream active_stream = nullptr) {
    if (device == INVALID_DEVICE_ORDINAL) {
      const Status status = detail::Vendor::current_device(&device);
      if (status != detail::Vendor::kSuccess) {
        if (d_ptr != nullptr) *d_ptr = nullptr;
        return status;
      }
    }
    return translate(tally_allocator_allocate(allocator_.get(), d_ptr, bytes != 0 ? bytes : 1, 0,
                                              kType, device, StreamRef(active_stream).get()));
  }

  TALLY_DETAIL_READS_STREAM Status DeviceAllocate(void** d_ptr, std::size_t bytes,
                                                  Stream active_stream = nullptr) {
    return DeviceAllocate(INVALID_DEVICE_ORDINAL, d_ptr, bytes, active_stream);
  }

  /// Frees behind the work queued on the block's stream, which must still exist.
  Status DeviceFree(int device, void* d_ptr) {
    return translate(
        tally_allocator_deallocate(allocator_.get(), d_ptr, kType, device, TALLY_OWN_STREAM));
  }

  Status DeviceFree(void* d_ptr) { return DeviceFree(INVALID_DEVICE_ORDINAL, d_ptr); }

  Status FreeAllCached() {
    return translate(tally_allocator_release(allocator_.get(), kType, TALLY_ALL));
  }

  /// For what CUB does not have: reserve(), figures(), settings and a GraphPool.
  const Allocator& allocator() const noexcept { return allocator_; }

  const unsigned int bin_growth = 2;
  const unsigned int min_bin = 1;
  const unsigned int max_bin = INVALID_BIN;
  const bool skip_cleanup = false;
  bool debug = false;  ///< Has no effect. See the setting `log`.

 private:
  static Status translate(tally_status status) {
    return detail::vendor_status<detail::Vendor>(status);
  }

  static std::string setting(std::size_t limit) {
    // No device has that much, and a setting cannot say it.
    return "cache_limit=" + (limit >> 52 != 0 ? "off" : std::to_string(limit));
  }

  static Allocator make_instance(std::size_t limit, bool immortal) {
    if (!immortal) return Allocator(setting(limit));
    tally_allocator* made = nullptr;
    detail::check(tally_allocator_create(&made, setting(limit).c_str()));
    return Allocator::borrow(made);
  }

  std::mutex limit_mutex_;
  std::size_t limit_ = INVALID_SIZE;
  const Allocator allocator_;

 public:
  const std::size_t& max_cached_bytes = limit_;  ///< SetMaxCachedBytes changes it.
  const CachedBytes cached_bytes{allocator_};
};

/// Runs an algorithm that is called twice, as `algorithm(void* storage, size_t& bytes)`: with null
/// to learn the size, then with that much memory of the current device. The algorithm has to queue
/// its work on `stream`, and the memory is freed behind that work. Gives the first failure.
template <typename Algorithm>
TALLY_DETAIL_READS_STREAM detail::Vendor::Status with_temporary_storage(
    CachingDeviceAllocator& cache, detail::Vendor::Stream stream, Algorithm&& algorithm) {
  std::size_t bytes = 0;
  void* storage = nullptr;
  detail::Vendor::Status status = algorithm(storage, bytes);
  if (status == detail::Vendor::kSuccess) status = cache.DeviceAllocate(&storage, bytes, stream);
  if (status != detail::Vendor::kSuccess) return status;
  try {
    status = algorithm(storage, bytes);
  } catch (...) {
    static_cast<void>(cache.DeviceFree(storage));
    throw;
  }
  const detail::Vendor::Status freed = cache.DeviceFree(storage);
  return status != detail::Vendor::kSuccess ? status : freed;
}

}  // namespace TALLY_DETAIL_VENDOR
}  // namespace v1
}  // namespace tally
