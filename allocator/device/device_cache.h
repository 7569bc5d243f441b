// The allocator of one device. It serves blocks itself, and owns the parts that do all the rest.
// Thread-safe.
#pragma once

#include <atomic>

#include "allocator/device/device_captures.h"
#include "allocator/device/device_pools.h"
#include "allocator/device/device_views.h"
#include "allocator/device/leak_watch.h"
#include "allocator/device/miss_handler.h"
#include "allocator/device/pauses.h"
#include "allocator/device/request.h"
#include "allocator/heap/live_table.h"
#include "allocator/sharing/imports.h"

namespace tally {

class DeviceCache {
  // What a hit uses comes first.
  // The default stream's free lists. Null while every call has to take the slow path.
  FreeLists* hit_lists_ TALLY_GUARDED_BY(device_lock) = nullptr;
  LiveTable live_ TALLY_GUARDED_BY(device_lock);
  Memory memory_;
  Streams streams_;
  Reclaimer reclaimer_{memory_, streams_};
  const CacheOwner owner_;
  Tenancy tenancy_{memory_, streams_, reclaimer_, owner_};
  LeakWatch leaks_ TALLY_GUARDED_BY(device_lock);

 public:
  DeviceCache(Backend& backend, Device device, Account& account, bool durable_streams,
              std::atomic<std::uint64_t>& last_pool, CacheOwner owner);
  /// Returns all idle memory. Blocks that are still live stay mapped, as work may be using them.
  ~DeviceCache();

  Releases releases{memory_, streams_, reclaimer_, tenancy_, owner_};
  DevicePools pools{memory_, reclaimer_};
  DeviceCaptures captures{memory_, streams_, releases};
  DeviceViews views{memory_, streams_, tenancy_, leaks_};
  Exports exports{memory_};
  Imports imports{memory_.driver};
  Pauses pauses{memory_, streams_, reclaimer_, exports, tenancy_};

  Device device() const { return memory_.driver.device; }
  const DeviceDriver& driver() const { return memory_.driver; }

  // Blocks. The two inline functions are in hit_path.h.
  /// For a request that is_plain().
  inline Address allocate_plain(const Request& request);
  /// The size is not 0, and the alignment is 0 or a power of two.
  Address allocate(const Request& request);
  /// False if no live block starts at `address`. See Allocator::deallocate().
  inline bool deallocate(Address address, Stream stream, bool own_may_be_gone = false);
  /// See Allocator::record_stream().
  bool record_stream(Address address, Stream handle, std::optional<int> stream_device,
                     Lifetime lifetime);
  /// Makes `size` contiguous idle bytes ready for a stream. The adaptive policy keeps that much
  /// until the next full release. Throws as allocate() does.
  void reserve(Bytes size, Stream handle = Stream::kDefault);
  /// Finds the live block that holds `address`.
  std::optional<Placement> locate(Address address);

  /// For the requests to come; live blocks stay as they are.
  void set_mode(ModeChoice mode);
  /// From now on requests may name a region.
  void allow_regions(const Paging& paging);
  bool allows_regions() const { return allows_regions_; }
  void tune(const Tuning& tuning);

  /// The framework may queue work on this stream, which exists now.
  void meet_stream(Stream handle) {
    const DeviceLock lock(memory_.driver.mutex);
    streams_.table.meet(handle);
  }
  /// Opens all pages to another device. With `its_streams`, see StreamTable::add_peer() too.
  void add_peer(int peer, bool its_streams);
  /// A bit for each of those.
  std::uint64_t peers() const { return peers_; }

  /// Calls `use` under the device lock, to add an observer or publish an event.
  void with_journal(absl::FunctionRef<void(Journal&)> use) {
    const DeviceLock lock(memory_.driver.mutex);
    use(memory_.journal);
  }
  /// Called in a forked child, before it has a second thread.
  void after_fork();

 private:
  // In hit_path.h.
  inline Address hand_out(Range* block, FreeList& free_list, const Request& request, bool on_device)
      TALLY_REQUIRES(device_lock);
  /// Whether nothing but its own stream stands between the block and its free list.
  inline bool is_plain_free(const Range& block, Stream stream) const TALLY_REQUIRES(device_lock);
  inline void end_life(Range*& entry, bool on_device) TALLY_REQUIRES(device_lock);
  inline bool maintenance_due_after_free() TALLY_REQUIRES(device_lock);

  /// `searched` is a free list that has just been found to have no fit, or null.
  Address allocate_slowly(const Request& request, const FreeList* searched) TALLY_DEVICE_LOCK_ONLY;
  Miss miss_for(FreeList& free_list, Bytes size, Bytes alignment) const TALLY_REQUIRES(device_lock);
  Range* find_fit(const Miss& miss) const;
  /// From `fit`, or if that is null as a miss.
  Range* claim(Miss miss, const Request& request, Range* fit) TALLY_DEVICE_LOCK_ONLY;
  Range* live_block_around(Address address) TALLY_REQUIRES(device_lock);
  void deallocate_slowly(Range*& entry, Stream handle) TALLY_DEVICE_LOCK_ONLY;
  void publish_allocation(const Range& block, const Request& request) noexcept
      TALLY_REQUIRES(device_lock);
  void publish_plain_free(const Range& block) noexcept TALLY_REQUIRES(device_lock);
  void note_pool_call(Pool* pool, int change_in_blocks) const TALLY_REQUIRES(device_lock);
  void learn_paging(const Paging& paging) TALLY_DEVICE_LOCK_ONLY;

  MissHandler misses_{memory_, streams_, reclaimer_, pauses.host_pages, tenancy_};

  std::atomic<bool> allows_regions_ = false;
  std::atomic<std::uint64_t> peers_ = 0;
  std::atomic<std::uint64_t> peers_with_streams_ = 0;
};

}  // namespace tally
