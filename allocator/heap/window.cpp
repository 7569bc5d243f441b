#include "allocator/heap/window.h"

#include <algorithm>

namespace tally {
namespace {

/// Any window will do as far as memory goes, and a better one only saves moves. So a search that
/// has one looks no further than the holes that changed last.
constexpr std::size_t kEnoughHoles = 256;

bool usable_by(const Search& search, const Range* range) {
  if (is_hole(range)) return !search.shuns(*range->extent);
  return range != nullptr && range->state == RangeState::kFree && search.may_take(*range);
}

}  // namespace

RangeList& holes_for(Heap& heap, const Miss& miss) {
  if (miss.free_list.pool != nullptr) return miss.free_list.holes;
  return heap.holes[miss.free_list.region][static_cast<std::size_t>(miss.zone)];
}

WindowSearch::WindowSearch(Heap& heap, const Search& search)
    : search_(search), own_holes_(holes_for(heap, search)) {
  search_around(own_holes_);
  if (search.memory_is_short() && search.free_list.pool == nullptr && search.zone != Zone::kSmall) {
    const Zone other = search.zone == Zone::kLarge ? Zone::kMedium : Zone::kLarge;
    search_around(heap.holes[search.free_list.region][static_cast<std::size_t>(other)]);
  }
}

void WindowSearch::search_around(const RangeList& holes) {
  std::size_t looked = 0;
  for (Range* const hole : holes) {
    if (++looked > search_.at_most(kEnoughHoles) && found()) break;
    search_around(hole);
  }
}

// A run of usable ranges may have several seeds, and is searched only from its first.
void WindowSearch::search_around(Range* seed) {
  if (!usable_by(search_, seed)) return;
  Range* first = seed;
  if (usable_by(search_, first->before)) {
    first = first->before;
    if (first->free_list != &search_.free_list || usable_by(search_, first->before)) return;
  }
  // Most runs are too short, and a look at their ends shows it.
  const Range* last = seed;
  while (usable_by(search_, last->after)) last = last->after;
  if (last->end() - first->address < search_.size) return;
  run_.clear();
  unmapped_before_.assign(1, 0);
  for (Range* range = first; usable_by(search_, range); range = range->after) {
    run_.push_back(range);
    unmapped_before_.push_back(unmapped_before_.back() + (is_hole(range) ? range->size : 0));
  }
  for (std::size_t i = 0; i < run_.size(); ++i) consider(i);
}

// Ranks the window that starts as early as it can in the run's range number `first`.
void WindowSearch::consider(std::size_t first) {
  const Address start = round_up(run_[first]->address, search_.alignment);
  const Address end = start + search_.size;
  if (start >= run_[first]->end() || end > run_.back()->end()) return;
  const auto last =
      static_cast<std::size_t>(std::ranges::lower_bound(run_, end, {}, &Range::end) - run_.begin());
  const Bytes before = start - run_[first]->address;
  const Bytes after = run_[last]->end() - end;
  const Bytes outside = (is_hole(run_[first]) ? before : 0) + (is_hole(run_[last]) ? after : 0);
  const Bytes missing = unmapped_before_[last + 1] - unmapped_before_[first] - outside;
  // A request adds pages in another zone only to make use of idle memory there, and only if it
  // must.
  const bool own_zone = run_[first]->extent->holes == &own_holes_;
  if (!own_zone && missing > 0 && (!search_.memory_is_short() || missing == search_.size)) return;
  const auto rank = std::tuple(missing, before + after, start);
  if (found() && rank >= best_rank_) return;
  best_rank_ = rank;
  best_ = Window{start, missing, {&run_[first], &run_[last] + 1}};
}

std::optional<Window> WindowSearch::best() && {
  if (!found()) return {};
  return std::move(best_);
}

std::optional<Window> window_with_headroom(Heap& heap, const Search& search, Bytes headroom,
                                           Bytes granule) {
  Range* largest = nullptr;
  for (Range* const hole : holes_for(heap, search)) {
    if (largest == nullptr || hole->size > largest->size) largest = hole;
  }
  const Bytes alignment = std::max(granule, search.alignment);
  if (largest == nullptr || largest->size < 3 * (search.size + alignment)) return {};
  const Bytes gap = std::min(headroom, (largest->size - search.size - alignment) / 2);
  return Window{round_up(largest->address + gap, alignment), search.size, {largest}};
}

std::optional<Window> window_at(Heap& heap, const Search& search, Address start) {
  Window window{start};
  const Address end = start + search.size;
  for (Range* range = heap.range_at(start); usable_by(search, range); range = range->after) {
    // After a wait, the address may be in another extent than when the free list was chosen.
    const Extent& extent = *range->extent;
    if (extent.pool != search.free_list.pool || extent.band != search.free_list.band ||
        extent.region != search.free_list.region || extent.on_host) {
      break;
    }
    window.ranges.push_back(range);
    if (is_hole(range)) {
      window.missing += std::min(range->end(), end) - std::max(range->address, start);
    }
    if (range->end() >= end) return window;
  }
  return {};
}

}  // namespace tally
