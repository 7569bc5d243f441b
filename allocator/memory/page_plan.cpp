#include "allocator/memory/page_plan.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tally {
namespace {

constexpr std::size_t kEnoughRanges = 256;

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
    Span left = table.whole_pages_in(range->span());
    if (left.size() == 0) return Found::kNoPage;
    const double yield = static_cast<double>(left.size()) / static_cast<double>(range->size);
    if (range->size < kLeastLarge && yield < rules.least_yield) return Found::kSome;
    // Hits cut blocks from a range's front. If pages left from there too, the two would take turns,
    // and scatter the blocks that stay.
    while (left.size() > 0 && found < enough) {
      const Span page = table.span_at(left.to - 1);
      left.to = page.from;
      const bool in_window = page.from < window.start + search.size && page.to > window.start;
      if (in_window || search.graph_memory.keeps(page)) continue;
      donors.push_back({page.size(), range, page.from});
      found += page.size();
    }
    return found < enough ? Found::kSome : Found::kEnough;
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

  // A few more than are missing, as not every size of page fits in every hole.
  std::vector<PagePlan::Page> donors = find_donors(
      table, search, window, rules, window.missing + window.ranges.size() * rules.page_size);
  auto unused = donors.begin();

  for (Range* const hole : window.ranges) {
    if (!is_hole(hole)) continue;
    PagePlan::Fill& fill = plan.fills.emplace_back(
        PagePlan::Fill{hole, std::max(hole->address, round_down(window.start, granule))});
    const Bytes room = hole->end() - fill.address;
    const Bytes needed =
        std::min(room, round_up(window.start + search.size, granule) - fill.address);
    const bool is_shared = fill.address + needed > window.start + search.size;
    const Bytes last = rules.ends_small && is_shared ? granule : 0;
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
    while (fill.size < needed) {
      const Bytes left = needed - fill.size;
      const Bytes ahead = last > 0 ? 0 : std::min(rules.least_page, room - fill.size);
      const Bytes size =
          std::min(rules.page_size, std::max(left > last ? left - last : left, ahead));
      fill.pages.push_back({size});
      fill.size += size;
      plan.created += size;
    }
  }
  return plan;
}

// A driver call costs the same for any size of page, so this keeps their number near 2,000.
Bytes page_size_for_refill(Bytes total, Bytes granule) {
  return round_up(std::clamp(std::bit_floor(total / 2048), 4 * kMiB, 32 * kMiB), granule);
}

}  // namespace tally
