#include "allocator/memory/page_plan.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tally {
namespace {

constexpr std::size_t kEnoughRanges = 256;

// A driver call costs the same for any size of page, while each gap between live blocks strands
// about one page. So pages grow with the heap. They are smaller where several streams each have
// gaps of their own, and larger where few gaps are to be expected: among blocks that pile up, and
// inside a request that takes very many.
Bytes new_page_size(const Search& search, Bytes held, const PageRules& rules) {
  const Bytes granule = rules.granule;
  const Bytes heap = held + search.size;
  if (search.free_list.band == kSmallBand || heap <= 128 * kMiB || rules.ceiling < 512 * kMiB)
    return granule;
  const bool several_streams = std::ranges::any_of(search.others, [&](const FreeList* other) {
    return other->stream != search.free_list.stream;
  });
  const Bytes for_heap = heap < 6 * kGiB ? 4 * kMiB : heap < 48 * kGiB ? 8 * kMiB : 16 * kMiB;
  const Bytes usual = std::max({granule, 4 * kMiB, several_streams ? for_heap / 2 : for_heap});
  if (search.accumulating && !search.memory_is_short()) {
    return std::clamp(std::bit_floor(search.size / 2), usual, 2 * usual);
  }
  return search.size >= 192 * usual ? 2 * usual : usual;
}

/// Idle pages, until there are `enough` bytes of them. The request's own free list comes first, and
/// in each free list the short ranges, which serve the fewest requests.
std::vector<PagePlan::Page> find_donors(const PageTable& table, const Search& search,
                                        const Window& window, const PageRules& rules,
                                        Bytes enough) {
  if (!rules.movable) return {};
  using Found = FreeIndex::Found;
  std::vector<PagePlan::Page> donors;
  Bytes found = 0;
  const auto take_from = [&](Range* range) {
    if (!range->extent->paged) return Found::kNoPage;
    const bool crosses = range->extent->band != search.free_list.band;
    if (range->epoch > *rules.movable || (crosses && range->epoch > rules.movable_across_bands) ||
        !search.may_take(*range)) {
      return Found::kSome;
    }
    Found result = Found::kNoPage;
    table.for_each(range->address, range->end(), [&](Address at, const PageTable::Page& page) {
      if (at + page.size > range->end()) return false;
      result = Found::kSome;
      const bool in_window = at < window.start + search.size && at + page.size > window.start;
      if (!in_window && !search.graph_memory.keeps({at, at + page.size})) {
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
    std::size_t looked = 0;
    free_list.index.find_pages(rules.granule, [&](Range* range) {
      if (++looked > kEnoughRanges) return Found::kEnough;
      if (!is_hole(range->before) && !is_hole(range->after)) return Found::kSome;
      const Found result = take_from(range);
      if (result != Found::kNoPage) taken.push_back(range);
      return result;
    });
    if (found >= enough) return true;
    std::size_t in_vain = 0;
    free_list.index.find_pages(rules.granule, [&](Range* range) {
      if (std::ranges::count(taken, range) > 0) return Found::kSome;
      const Bytes before = found;
      const Found result = take_from(range);
      if (result == Found::kSome && found == before) ++in_vain;
      return in_vain > search.at_most(kEnoughRanges) ? Found::kEnough : result;
    });
    return found >= enough;
  };
  if (take_from_list(search.free_list)) return donors;
  for (const FreeList* const other : search.others) {
    if (take_from_list(*other)) break;
  }
  return donors;
}

}  // namespace

PagePlan plan_pages(const PageTable& table, const Search& search, const Window& window,
                    const PageRules& rules) {
  const Bytes granule = rules.granule;
  PagePlan plan;
  if (window.missing == 0) return plan;
  const Bytes page_size = new_page_size(search, table.held(), rules);
  // A few more than are missing, as not every size of page fits in every hole.
  std::vector<PagePlan::Page> donors =
      find_donors(table, search, window, rules, window.missing + window.ranges.size() * page_size);
  auto unused = donors.begin();
  // Blocks that pile up share the page in which one ends and the next begins, and the one that
  // stays longer pins it. Where a large page would be much of a block, the last one is the
  // smallest.
  const bool ends_small = search.accumulating && page_size >= 8 * kMiB &&
                          search.size >= kLeastLarge && search.size < 32 * kMiB &&
                          (window.start + search.size) % granule != 0;

  for (Range* const hole : window.ranges) {
    if (!is_hole(hole)) continue;
    PagePlan::Fill& fill = plan.fills.emplace_back(
        PagePlan::Fill{hole, std::max(hole->address, round_down(window.start, granule))});
    const Bytes room = hole->end() - fill.address;
    const Bytes needed =
        std::min(room, round_up(window.start + search.size, granule) - fill.address);
    // New pages get smaller toward the block's end, which is where a page is later stranded.
    const auto add_new_page = [&] {
      const Bytes left = needed - fill.size;
      const Bytes before_last = std::max(left - granule, granule);
      const Bytes size = std::min(page_size, ends_small ? before_last : std::bit_floor(left));
      fill.pages.push_back({size});
      fill.size += size;
      plan.created += size;
    };
    for (auto donor = unused; donor != donors.end() && fill.size < needed; ++donor) {
      if (donor->size > 0 && donor->size <= room - fill.size) {
        fill.pages.push_back(*donor);
        plan.moved += donor->size;
        raise_to(plan.latest_moved, donor->donor->epoch);
        fill.size += std::exchange(donor->size, 0);
        ++plan.moved_pages;
      }
      if (donor == unused && donor->size == 0) ++unused;
    }
    while (fill.size < needed) add_new_page();
  }
  return plan;
}

// A driver call costs the same for any size of page, so this keeps their number near 2,000.
Bytes page_size_for_refill(Bytes total, Bytes granule) {
  return round_up(std::clamp(std::bit_floor(total / 2048), 4 * kMiB, 32 * kMiB), granule);
}

}  // namespace tally
