#include "allocator/memory/page_plan.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tally {
namespace {

constexpr int kEnoughRanges = 256;

// A driver call costs the same for any size of page, while each gap between live blocks strands
// about one page. So pages grow with the heap, and are doubled inside a request that takes very
// many.
Bytes new_page_size(const Miss& miss, Bytes held, Bytes granule) {
  const Bytes heap = held + miss.size;
  if (miss.free_list.band == kSmallBand || heap <= 256 * kMiB) return granule;
  const Bytes usual = heap < 6 * kGiB ? 4 * kMiB : heap < 48 * kGiB ? 8 * kMiB : 16 * kMiB;
  return std::max(granule, miss.size >= 192 * usual ? 2 * usual : usual);
}

/// Idle pages, until there are `enough` bytes of them. The request's own free list comes first, and
/// in each free list the short ranges, which serve the fewest requests.
std::vector<PagePlan::Page> find_donors(StreamTable& streams, const PageTable& table,
                                        const Miss& miss, const Window& window,
                                        const PageRules& rules, Bytes enough) {
  if (!rules.movable) return {};
  using Found = FreeIndex::Found;
  std::vector<PagePlan::Page> donors;
  Bytes found = 0;
  const auto take_from = [&](Range* range) {
    if (!range->region->paged) return Found::kNoPage;
    if (range->epoch > *rules.movable || !miss.may_take(*range)) return Found::kSome;
    Found result = Found::kNoPage;
    table.for_each(range->address, range->end(), [&](Address at, const PageTable::Page& page) {
      if (at + page.size > range->end()) return false;
      result = Found::kSome;
      const bool in_window = at < window.start + miss.size && at + page.size > window.start;
      if (!in_window) {
        donors.push_back({page.size, range, at});
        found += page.size;
      }
      return found < enough;
    });
    return found < enough ? result : Found::kEnough;
  };
  const auto take_from_list = [&](const FreeList& free_list) {
    // Ranges beside a hole come first, as taking their pages splits no run of mapped addresses.
    // That search is bounded. The second one takes from any range.
    std::vector<const Range*> taken;
    int looked = 0;
    free_list.index.find_pages(rules.granule, [&](Range* range) {
      if (++looked > kEnoughRanges) return Found::kEnough;
      if (!is_hole(range->before) && !is_hole(range->after)) return Found::kSome;
      const Found result = take_from(range);
      if (result != Found::kNoPage) taken.push_back(range);
      return result;
    });
    return found >= enough || free_list.index.find_pages(rules.granule, [&](Range* range) {
      return std::ranges::count(taken, range) > 0 ? Found::kSome : take_from(range);
    });
  };
  if (take_from_list(miss.free_list)) return donors;
  for (const StreamState& stream : streams) {
    for (const FreeList& free_list : stream.free_lists()) {
      if (&free_list != &miss.free_list && take_from_list(free_list)) return donors;
    }
  }
  return donors;
}

}  // namespace

PagePlan plan_pages(StreamTable& streams, const PageTable& table, const Miss& miss,
                    const Window& window, const PageRules& rules) {
  const Bytes granule = rules.granule;
  PagePlan plan;
  if (window.missing == 0) return plan;
  const Bytes page_size = new_page_size(miss, table.held(), granule);
  // A few more than are missing, as not every size of page fits in every hole.
  std::vector<PagePlan::Page> donors = find_donors(
      streams, table, miss, window, rules, window.missing + window.ranges.size() * page_size);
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
    while (fill.size < needed && plan.created + page_size <= rules.slack) add_new_page();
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
