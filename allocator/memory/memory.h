// Owns all that one cache holds from the driver: the heap, the pools and the pages. Whoever takes
// memory or returns it reports that here, and is told how much more may be taken.
// Locks: the device lock, and for the pages also the mapping lock.
#pragma once

#include <functional>

#include "allocator/heap/heap.h"
#include "allocator/memory/headroom.h"
#include "allocator/memory/page_table.h"
#include "allocator/memory/pools.h"
#include "allocator/memory/tuning.h"

namespace tally {

class Memory {
 public:
  using GrowthListener = std::function<void(Bytes size, Nanos now)>;

  /// `last_pool` is the latest number that any device has given a pool.
  Memory(Backend& backend, Device device, Account& account, std::atomic<std::uint64_t>& last_pool,
         GrowthListener on_growth)
      : driver(backend, device, account.mutex),
        journal(device, account),
        pools(driver, journal, last_pool),
        table(backend, device.index),
        on_growth_(std::move(on_growth)) {}

  DeviceDriver driver;
  Journal journal TALLY_GUARDED_BY(device_lock);
  Heap heap TALLY_GUARDED_BY(device_lock){journal};
  Pools pools TALLY_GUARDED_BY(device_lock);
  PageTable table TALLY_GUARDED_BY(mapping_lock);
  PagingPolicy policy TALLY_GUARDED_BY(device_lock);

  Headroom headroom TALLY_GUARDED_BY(device_lock);
  Tuning tuning TALLY_GUARDED_BY(device_lock);
  /// For the requests to come outside the regions. A region's are served from pages in any mode.
  ModeChoice mode TALLY_GUARDED_BY(device_lock);
  // These two are written once, under both locks, before `has_pages`.
  Paging paging;
  Bytes granule = 2 * kMiB;  ///< The smallest page.
  std::atomic<bool> has_pages = false;
  /// A segment has come at an address that is no multiple of the unit of blocks.
  bool loosely_aligned TALLY_GUARDED_BY(device_lock) = false;

  /// In segments that were bought to leave a larger one whole, since the cache last gave any back.
  Bytes bought_instead TALLY_GUARDED_BY(device_lock) = 0;

  const Tally& tally() const TALLY_REQUIRES(device_lock) { return journal.tally(); }
  /// The most that may be reserved.
  Bytes ceiling() const TALLY_REQUIRES(device_lock) {
    return std::min(tuning.limit, driver.capacity);
  }
  /// How much more may be taken from the driver now.
  Bytes room() const TALLY_REQUIRES(device_lock) {
    // Any other driver refuses by itself what it does not have.
    const Bytes most = driver.info.integrated ? std::min(ceiling(), headroom.available) : ceiling();
    return excess(most, tally().reserved + driver.in_flight());
  }

  /// Both clocks of the back end, before some calls.
  struct Start {
    Nanos now;
    Nanos stopwatch;
  };
  Start start() const { return {driver.backend.now(), driver.backend.stopwatch()}; }
  // The driver has given memory, or taken it back, in calls that began at `since`.
  void count_growth(Bytes size, Start since) TALLY_REQUIRES(device_lock);
  void count_return(Bytes size, Start since) TALLY_REQUIRES(device_lock);
  // Addresses of an extent get memory behind them, or lose it. For a segment that is all of them.
  void add_span(const Extent& extent, Span span) TALLY_REQUIRES(device_lock);
  void remove_span(const Extent& extent, Span span) TALLY_REQUIRES(device_lock);

  /// Reserves the addresses of `extent`, and gives them as a hole.
  Range* add_addresses(const Extent& extent) TALLY_BOTH_LOCKS;
  /// A transaction in which `call` maps pages, `created` bytes of them new.
  template <typename Call, typename Undo = void (*)()>
  void map_pages(Bytes created, Call call, Undo undo = [] {}) TALLY_BOTH_LOCKS {
    const absl::Cleanup count = [this, since = start()]()
                                    TALLY_NO_LOCK_ANALYSIS { count_held(since); };
    driver.transact_pages(call, undo, created);
  }
  /// Makes a hole again of a claimed range that has been given pages from its start on.
  void discard(Range* range) TALLY_BOTH_LOCKS;
  /// Gives back the pages that are mapped nowhere.
  void release_unmapped(Nanos unmapping_took = {}) TALLY_BOTH_LOCKS;
  /// The end of the page, or of the segment, that holds the byte of `range` before `address`.
  Address page_end(const Range& range, Address address) const TALLY_REQUIRES(mapping_lock) {
    return range.extent->paged ? table.span_at(address - 1).to : range.extent->span().to;
  }

  /// Gives `heir` the first `wanted` bytes of an idle range, and the rest of the page or segment in
  /// which those end. Says how many bytes that was.
  Bytes hand_over(Range* range, Bytes wanted, FreeList& heir) TALLY_BOTH_LOCKS;

  /// `span` has device pages again after a pause or an overflow. Its blocks count as being on the
  /// device, and its idle ranges become free. Gives the bytes of its live blocks.
  Bytes put_on_device(Span span, StreamTable& streams) TALLY_REQUIRES(device_lock);
  /// Counts a live or pending block as being in another place.
  void relocate(Range& block, Place to) TALLY_REQUIRES(device_lock);

 private:
  void count_held(Start since) TALLY_BOTH_LOCKS;

  const GrowthListener on_growth_;
  Bytes counted_ TALLY_GUARDED_BY(mapping_lock) = 0;  // the part of table.held() in the ledger
};

}  // namespace tally
