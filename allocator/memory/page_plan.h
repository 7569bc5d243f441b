// Decides which pages go into a window's holes: idle ones from elsewhere first, then new ones.
// Changes nothing. Locks: the device lock and the mapping lock.
#pragma once

#include <optional>
#include <vector>

#include "allocator/heap/window.h"
#include "allocator/memory/page_table.h"

namespace tally {

struct PagePlan {
  struct Page {
    Bytes size = 0;
    Range* donor = nullptr;  ///< The free range that it comes from, or null for a new page.
    Address from = 0;
  };

  /// The pages for one hole, side by side.
  struct Fill {
    Range* hole = nullptr;
    Address address = 0;
    Bytes size = 0;
    std::vector<Page> pages;
  };

  std::vector<Fill> fills;
  Bytes created = 0;
  Bytes moved = 0;
  std::size_t moved_pages = 0;
  bool for_headroom = false;  ///< The headroom has kept the policy from sparing these moves.
  Epoch latest_moved = 0;     ///< The epoch of the latest free of any page that moves.
};

struct PageRules {
  Bytes granule = 0;    ///< The smallest page.
  Bytes page_size = 0;  ///< The largest new one.

  bool ends_small = false;       ///< A new page that the block only partly fills is the smallest.
  std::optional<Epoch> movable;  ///< Pages freed up to this epoch may move. If absent, none may.
  /// The same for pages of the other band. PyTorch never gives a large block's memory to a small
  /// request or the reverse, so programs get away with still using it on another stream.
  Epoch movable_across_bands = 0;
  double least_yield = 0;  ///< See PagingConstants.
  Bytes least_page = 0;    ///< A new page has this size even if less is needed.
};

PagePlan plan_pages(const PageTable& table, const Search& search, const Window& window,
                    const PageRules& rules);

/// The size of page for giving `total` bytes of live blocks their memory again, all at once.
Bytes page_size_for_refill(Bytes total, Bytes granule);

}  // namespace tally
