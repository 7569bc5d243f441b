// Backs a device's address ranges with pages: it creates them, moves them, and gives them back.
//
// Queued work follows the physical page. A moved page takes its epoch along to the new address.
// Its old address stays mapped, as a *stale* range with that epoch, until the epoch is safe. If
// that work may be unfinished, the stream is made to end it before its next kernel starts.
//
// Locks: the mapping lock and the device lock. The device is unlocked around driver calls. Whatever
// those calls work on is claimed first, so hits and frees go on beside them.
#pragma once

#include <vector>

#include "allocator/heap/graph_memory.h"
#include "allocator/memory/budget.h"
#include "allocator/memory/growing_blocks.h"
#include "allocator/memory/move_budget.h"
#include "allocator/memory/moves.h"
#include "allocator/memory/page_plan.h"
#include "allocator/memory/page_table.h"
#include "allocator/memory/pools.h"
#include "allocator/memory/slice.h"
#include "allocator/streams/fences.h"

namespace tally {

class Pager {
 public:
  Pager(Backend& backend, int device, DeviceMutex& mutex, Heap& heap, Journal& journal,
        Budget& budget, Pools& pools, StreamTable& streams, Fences& fences);

  /// Comes before the first page. Regions need no more than this.
  void set_paging(const Paging& paging) TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes granule() const { return granule_; }
  /// From now on ordinary memory is pages too.
  void enable() TALLY_REQUIRES(device_lock) { enabled_ = true; }
  bool enabled() const TALLY_REQUIRES(device_lock) { return enabled_; }
  /// Whether a pool's memory should be pages, as long as ordinary memory is.
  bool serves(const Pool& pool) const TALLY_REQUIRES(device_lock) {
    return enabled_ && serves_pools_ && pool.allows_pages();
  }
  void set_moves(Moves moves) TALLY_REQUIRES(device_lock) { moves_ = moves; }
  Moves moves() const TALLY_REQUIRES(device_lock) { return moves_; }

  /// Reserves addresses for a request that has no window. False if the driver has none to give.
  bool add_addresses(const Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);

  /// Claims a block for `miss`, at `best` unless it seems to need room to grow. All or nothing:
  /// throws if the driver fails, and gives null if the limit leaves no room.
  Range* serve(const Miss& miss, Window best) TALLY_REQUIRES(device_lock, mapping_lock);
  /// The same for a request that has to be at `window`.
  Range* fill(const Miss& miss, const Window& window, bool may_move = true)
      TALLY_REQUIRES(device_lock, mapping_lock);

  // In pager_returns.cpp.
  /// Marks whole idle pages as draining, and says how many bytes. That is at most `wanted`, unless
  /// `at_least` lets the last page go past it. What `spared` keeps stays.
  Bytes drain(Bytes wanted, bool at_least, const GraphMemory* spared)
      TALLY_REQUIRES(device_lock, mapping_lock);
  /// The same for all the whole idle pages of one pool.
  Bytes drain(Pool& pool, const GraphMemory* spared) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Makes as many draining pages free again as `miss` could use.
  void take_back(const Miss& miss) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Unmaps the stale and draining ranges that can_go(), and releases the pages that are then
  /// mapped nowhere. A pool's pages go only with `pools_too`.
  void unmap(Epoch safe, bool pools_too, Slice& slice) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Gives back the reservations that have nothing in them, except those of referenced pools.
  void drop_empty_extents() TALLY_REQUIRES(device_lock, mapping_lock);
  /// The same for one pool.
  void drop_empty_extents(Pool& pool) TALLY_REQUIRES(device_lock, mapping_lock);
  void drop_empty_extents_of_released_pools() TALLY_REQUIRES(device_lock, mapping_lock);
  void drop_empty_host_extents() TALLY_REQUIRES(device_lock, mapping_lock);

  /// The bytes of whole idle pages, which could be moved or exchanged for new ones.
  Bytes idle_bytes() const TALLY_REQUIRES(device_lock, mapping_lock);
  /// The end of the page, or of the segment, that holds the byte of `range` before `address`.
  Address page_end(const Range& range, Address address) const TALLY_REQUIRES(mapping_lock);

  PageTable& table() TALLY_REQUIRES(mapping_lock) { return table_; }
  // For those who map pages through table() themselves.
  /// Reports the change in the pages held, by driver calls that began at `start`.
  void count_held(Nanos start) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Releases the pages that are mapped nowhere, and reports the change.
  void release_unmapped() TALLY_REQUIRES(device_lock, mapping_lock);
  /// Makes a hole again of a claimed range that has been given pages, in full or in part.
  void discard(Range* range) TALLY_REQUIRES(device_lock, mapping_lock);

 private:
  struct Claim {
    Range* range = nullptr;
    Address from = 0;
    Address to = 0;
    bool donor = false;
    bool hole = false;
  };

  Bytes usual_reservation(const Miss& miss) const TALLY_REQUIRES(device_lock);
  PageRules rules_for(const Miss& miss, const Window& window, bool may_move) const
      TALLY_REQUIRES(device_lock, mapping_lock);
  /// `took` is the time for all the mappings of the plan.
  void pay_for_moves(const Miss& miss, const PagePlan& plan, Nanos took)
      TALLY_REQUIRES(device_lock, mapping_lock);
  void drop_extent(Range* whole) TALLY_REQUIRES(device_lock, mapping_lock);
  std::vector<Claim> claim(const Miss& miss, const Window& window, const PagePlan& plan)
      TALLY_REQUIRES(device_lock, mapping_lock);
  PagePlan plan_for(const Miss& miss, const Window& window, bool may_move)
      TALLY_REQUIRES(device_lock, mapping_lock);
  void map_pages(const PagePlan& plan) TALLY_REQUIRES(mapping_lock) TALLY_EXCLUDES(device_lock);
  Range* commit(const Miss& miss, Address start, const PagePlan& plan,
                const std::vector<Claim>& claims) TALLY_REQUIRES(device_lock);
  void roll_back(const std::vector<Claim>& claims) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Gives the part that the driver would not unmap, still claimed, or null.
  Range* unmap_claimed(Range* range) TALLY_REQUIRES(device_lock, mapping_lock);
  /// `cursor` is a range at or after the page. Gives the draining range that the page is now in.
  Range* drain_page(Range* cursor, Address from, Address to) TALLY_REQUIRES(device_lock);

  Backend& backend_;
  const int device_;
  DeviceMutex& mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  Budget& budget_ TALLY_GUARDED_BY(device_lock);
  Pools& pools_ TALLY_GUARDED_BY(device_lock);
  StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Fences& fences_;
  MoveBudget move_budget_ TALLY_GUARDED_BY(device_lock);
  GrowingBlocks growing_ TALLY_GUARDED_BY(device_lock);
  bool told_of_slow_moves_ TALLY_GUARDED_BY(device_lock) = false;
  bool serves_pools_ TALLY_GUARDED_BY(device_lock) = false;
  bool enabled_ TALLY_GUARDED_BY(device_lock) = false;
  Moves moves_ TALLY_GUARDED_BY(device_lock) = Moves::kOn;
  PageTable table_ TALLY_GUARDED_BY(mapping_lock);
  Bytes counted_ TALLY_GUARDED_BY(mapping_lock) = 0;  // the part of table_.held() in the ledger
  Bytes granule_ = 2 * kMiB;  // written under both locks, so either is enough to read it
};

}  // namespace tally
