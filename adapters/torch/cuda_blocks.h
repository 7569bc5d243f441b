// Gives out and takes back PyTorch's GPU blocks, and tells everyone whom PyTorch's own allocator
// would tell: the profiler, the sanitizer, the history, and those who wait for a miss or for
// out-of-memory. Lock: its own, for the observers and the uncached blocks. No callback runs under
// it.
#pragma once

#include <array>
#include <atomic>
#include <unordered_set>
#include <vector>

#include "adapters/torch/history.h"
#include "base/mutex.h"

namespace tally::torch {

class CudaBlocks {
 public:
  /// Never destroyed: frees arrive during exit.
  static CudaBlocks& instance();

  /// `address`, if not null, is where the block has to start.
  void* allocate(std::size_t size, c10::DeviceIndex device, cudaStream_t stream, Lifetime lifetime,
                 const void* address = nullptr);
  /// False if the block is not one of the cache's.
  bool free(void* pointer) const;
  /// The deleter of cached blocks.
  static void delete_block(void* pointer);

  /// Straight from the driver, for when caching is off.
  void* allocate_uncached(std::size_t size);
  bool free_uncached(void* pointer);
  static void delete_uncached(void* pointer);

  void add_oom_observer(native::OutOfMemoryObserver observer);
  /// Of requests that the memory fraction refuses under throw_on_cudamalloc_oom.
  void add_rejection_observer(native::OutOfMemoryObserver observer);
  std::atomic<std::int64_t>& rejections(c10::DeviceIndex device) {
    return rejections_.at(static_cast<std::uint8_t>(device));
  }

  /// PyTorch changes its settings without telling the allocator.
  static void review_settings();

  History history{false};
  std::atomic<bool> pinned_is_served = false;

 private:
  static void on_miss();
  void report_shortage(const Shortage& shortage, cudaStream_t stream);

  Mutex mutex_;
  std::vector<native::OutOfMemoryObserver> oom_observers_ TALLY_GUARDED_BY(mutex_);
  std::vector<native::OutOfMemoryObserver> rejection_observers_ TALLY_GUARDED_BY(mutex_);
  std::array<std::atomic<std::int64_t>, 64> rejections_{};
  std::unordered_set<void*> uncached_ TALLY_GUARDED_BY(mutex_);
};

}  // namespace tally::torch
