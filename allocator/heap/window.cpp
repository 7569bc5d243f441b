#include "allocator/heap/window.h"

#include <algorithm>

namespace tally {
namespace {

/// Any window will do as far as memory goes, and a better one only saves moves. So a search that
/// has one looks no further than the holes that changed last.
constexpr std::size_t kEnoughHoles = 256;

bool usable_by(const Miss& miss, const Range* range) {
  return range != nullptr &&
         (is_hole(range) || (range->state == Range::State::kFree && miss.may_take(*range)));
}

}  // namespace

bool WindowSearch::usable(const Range* range) const {
  return usable_by(miss_, range);
}

RangeList& holes_for(Heap& heap, const Miss& miss) {
  return miss.free_list.pool != nullptr ? miss.free_list.holes
                                        : heap.holes(miss.free_list.region, miss.zone);
}

WindowSearch::WindowSearch(Heap& heap, const Miss& miss)
    : miss_(miss), own_holes_(holes_for(heap, miss)) {
  search_around(own_holes_);
  if (miss.memory_is_short && miss.free_list.pool == nullptr && miss.zone != Zone::kSmall) {
    search_around(heap.holes(miss.free_list.region,
                             miss.zone == Zone::kLarge ? Zone::kMedium : Zone::kLarge));
  }
}

void WindowSearch::search_around(const RangeList& holes) {
  std::size_t looked = 0;
  for (Range* const hole : holes) {
    if (++looked > miss_.at_most(kEnoughHoles) && found()) break;
    search_around(hole);
  }
}

// A run of usable ranges may have several seeds, and is searched only from its first.
void WindowSearch::search_around(Range* seed) {
  if (!usable(seed)) return;
  Range* first = seed;
  if (usable(first->before)) {
    first = first->before;
    if (first->free_list != &miss_.free_list || usable(first->before)) return;
  }
  // Most runs are too short, and a look at their ends shows it.
  const Range* last = seed;
  while (usable(last->after)) last = last->after;
  if (last->end() - first->address < miss_.size) return;
  run_.clear();
  unmapped_before_.assign(1, 0);
  for (Range* range = first; usable(range); range = range->after) {
    run_.push_back(range);
    unmapped_before_.push_back(unmapped_before_.back() + (is_hole(range) ? range->size : 0));
  }
  for (std::size_t i = 0; i < run_.size(); ++i) consider(i);
}

// Ranks the window that starts as early as it can in the run's range number `first`.
void WindowSearch::consider(std::size_t first) {
  const Address start = round_up(run_[first]->address, miss_.alignment);
  const Address end = start + miss_.size;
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
  if (!own_zone && missing > 0 && (!miss_.memory_is_short || missing == miss_.size)) return;
  const auto rank = std::tuple(missing, before + after, start);
  if (found() && rank >= best_rank_) return;
  best_rank_ = rank;
  best_ = Window{start, missing, {&run_[first], &run_[last] + 1}};
}

std::optional<Window> WindowSearch::best() && {
  if (!found()) return {};
  return std::move(best_);
}

std::optional<Window> window_with_headroom(Heap& heap, const Miss& miss, Bytes headroom,
                                           Bytes granule) {
  Range* largest = nullptr;
  for (Range* const hole : holes_for(heap, miss)) {
    if (largest == nullptr || hole->size > largest->size) largest = hole;
  }
  const Bytes alignment = std::max(granule, miss.alignment);
  if (largest == nullptr || largest->size < 3 * (miss.size + alignment)) return {};
  const Bytes gap = std::min(headroom, (largest->size - miss.size - alignment) / 2);
  return Window{round_up(largest->address + gap, alignment), miss.size, {largest}};
}

std::optional<Window> window_at(Heap& heap, const Miss& miss, Address start) {
  Window window{start};
  const Address end = start + miss.size;
  for (Range* range = heap.range_at(start); usable_by(miss, range); range = range->after) {
    // After a wait, the address may be in another extent than when the free list was chosen.
    const Extent& extent = *range->extent;
    if (extent.pool != miss.free_list.pool || extent.band != miss.free_list.band ||
        extent.region != miss.free_list.region || extent.on_host) {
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
