#include "allocator/page_plan.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace tally {
namespace {

// A driver call costs the same for any size of page, while each gap between live blocks strands
// about one page. So pages grow with the heap, and are doubled inside a request that takes very
// many.
Bytes new_page_size(const Miss& miss, Bytes held, Bytes granule) {
  const Bytes heap = held + miss.size;
  if (miss.lane.band == kSmallBand || heap <= 256 * kMiB) return granule;
  const Bytes usual = heap < 6 * kGiB ? 4 * kMiB : heap < 48 * kGiB ? 8 * kMiB : 16 * kMiB;
  return std::max(granule, miss.size >= 192 * usual ? 2 * usual : usual);
}

/// Idle pages in the order in which they should be taken, until there are `enough` bytes of them.
std::vector<PagePlan::Page> find_donors(Store& store, const PageTable& table, const Miss& miss,
                                        const Window& window, Bytes granule, Bytes enough) {
  if (store.moves == Moves::kOff) return {};
  const Epoch movable = store.moves == Moves::kCompleted ? store.clock.safe() : kNoEpoch;
  std::vector<Range*> ranges;
  store.for_each_free(granule, [&](Range* range) {
    if (range->region->paged && range->epoch <= movable && miss.may_take(*range)) {
      ranges.push_back(range);
    }
  });
  // Taking from beside a hole breaks up no mapped run, and short ranges serve the fewest requests.
  std::ranges::sort(ranges, {}, [&](const Range* range) {
    const bool enclosed = !is_hole(range->before) && !is_hole(range->after);
    return std::tuple(range->lane != &miss.lane, enclosed, range->size, range->address);
  });

  std::vector<PagePlan::Page> donors;
  Bytes found = 0;
  for (Range* const range : ranges) {
    if (found >= enough) break;
    table.for_each(range->address, range->end(), [&](Address at, const PageTable::Page& page) {
      const bool in_window = at < window.start + miss.size && at + page.size > window.start;
      if (at + page.size <= range->end() && !in_window && page.registrations == 0) {
        donors.push_back({page.size, range, at});
        found += page.size;
      }
      return found < enough;
    });
  }
  return donors;
}

}  // namespace

PagePlan plan_pages(Store& store, const PageTable& table, const Miss& miss, const Window& window,
                    Bytes granule, Bytes slack) {
  PagePlan plan;
  if (window.missing == 0) return plan;
  const Bytes page_size = new_page_size(miss, table.held(), granule);
  // A few more than are missing, as not every size of page fits in every hole.
  std::vector<PagePlan::Page> donors = find_donors(
      store, table, miss, window, granule, window.missing + window.ranges.size() * page_size);
  auto unused = donors.begin();

  for (Range* const hole : window.ranges) {
    if (!is_hole(hole)) continue;
    PagePlan::Fill& fill = plan.fills.emplace_back(
        PagePlan::Fill{hole, std::max(hole->address, round_down(window.start, granule))});
    const Bytes room = hole->end() - fill.address;
    const Bytes needed = std::min(room, round_up(window.start + miss.size, granule) - fill.address);
    // New pages get smaller toward the block's end, which is where a page is later stranded.
    const auto add_new_page = [&] {
      const Bytes size = std::min(page_size, std::bit_floor(needed - fill.size));
      fill.pages.push_back({size});
      fill.size += size;
      plan.created += size;
    };
    while (fill.size < needed && plan.created + page_size <= slack) add_new_page();
    for (auto donor = unused; donor != donors.end() && fill.size < needed; ++donor) {
      if (donor->size > 0 && donor->size <= room - fill.size) {
        fill.pages.push_back(*donor);
        fill.size += std::exchange(donor->size, 0);
        ++plan.moved_pages;
      }
      if (donor == unused && donor->size == 0) ++unused;
    }
    while (fill.size < needed) add_new_page();
  }
  return plan;
}

}  // namespace tally
