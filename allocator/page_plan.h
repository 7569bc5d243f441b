// Decides which pages go into a window's holes: idle ones from elsewhere first, then new ones.
// Changes nothing. Locks: the device's, and its mapping mutex.
#pragma once

#include <vector>

#include "allocator/page_table.h"
#include "allocator/store.h"
#include "allocator/window.h"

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
  std::size_t moved_pages = 0;
};

/// `granule` is the smallest page. `slack` is how much to buy even though idle pages could be
/// moved.
PagePlan plan_pages(Store& store, const PageTable& table, const Miss& miss, const Window& window,
                    Bytes granule, Bytes slack);

}  // namespace tally
