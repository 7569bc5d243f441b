// Backs a device's address ranges with pages: moves them, buys them, and gives them back.
//
// Pending work follows the physical page. A moved page takes its epoch along to the new address,
// and its old address stays mapped, as a stale range with that epoch, until the epoch is safe.
//
// Locks: the device's mapping mutex, and then the device's lock, which is let go of around driver
// calls. Whatever those calls work on is claimed first, so hits and frees go on beside them.
#pragma once

#include <vector>

#include "allocator/page_plan.h"
#include "allocator/page_table.h"
#include "allocator/slack.h"
#include "allocator/store.h"

namespace tally {

class Pager {
 public:
  explicit Pager(Store& store);

  /// Comes before the first page.
  void configure(const Paging& paging);

  /// Reserves addresses for a request that has no window. False if the driver has none to give.
  bool add_addresses(Lock& lock, const Miss& miss);

  /// Claims a block for `miss` at `window`. All or nothing: throws if the driver fails,
  /// and gives null if the limit leaves no room.
  Range* fill(Lock& lock, const Miss& miss, const Window& window);

  /// Marks whole idle pages as draining, and says how many bytes. Only the last may go past
  /// `wanted`, and only with `at_least`.
  Bytes drain(Bytes wanted, bool at_least);

  /// The bytes of whole idle pages, which could be moved or exchanged for new ones.
  Bytes idle_pages() const;

  /// Takes back as many draining pages as `miss` could use.
  void reclaim(const Miss& miss);

  /// Unmaps the stale and draining ranges whose epoch is safe, and releases what that sets free.
  void reap(Lock& lock);

  /// Gives back reservations that have nothing in them.
  void drop_empty_regions(Lock& lock);

  /// Adds `change` to the registrations of each page under [from, to).
  void register_pages(Address from, Address to, int change);

  /// The end of the page, or of the segment, that holds the byte of `range` before `address`.
  Address page_end(const Range& range, Address address) const;

  PageTable& table() { return table_; }

 private:
  struct Claim {
    Range* range = nullptr;
    Address from = 0;
    Address to = 0;
    bool donor = false;
    bool hole = false;
  };

  std::vector<Claim> claim(const Miss& miss, const Window& window, const PagePlan& plan);
  void map_pages(const PagePlan& plan);
  Range* commit(const Miss& miss, Address start, const std::vector<Claim>& claims);
  void roll_back(Lock& lock, const std::vector<Claim>& claims);
  void unmap_claimed(Lock& lock, const RangeList& ranges);
  /// `cursor` is a range at or after the page. Gives the draining range that the page is now in.
  Range* drain_page(Range* cursor, Address from, Address to);
  /// The driver calls that changed what is held began at `start`.
  void settle_ledger(Nanos start);

  Store& store_;
  Heap& heap_;
  PageTable table_;
  Slack slack_;
  Bytes granule_ = 2 * kMiB;
  Nanos move_cost_{};
  Bytes counted_ = 0;  // the part of table_.held() that the ledger knows of
};

}  // namespace tally
