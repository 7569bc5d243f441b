#include "allocator/window.h"

#include <algorithm>
#include <tuple>

namespace tally {
namespace {

using State = Range::State;

/// Any window will do as far as memory goes, and a better one only saves moves. So a search that
/// has one looks no further than the holes that changed last.
constexpr int kEnoughHoles = 256;

bool usable_by(const Miss& miss, const Range* range) {
  return range != nullptr &&
         (is_hole(range) || (range->state == State::kFree && miss.may_take(*range)));
}

class Search {
 public:
  explicit Search(const Miss& miss) : miss_(miss) {}

  /// A run is a longest row of usable ranges. Each has a seed (a hole, or another stream's range),
  /// or the index would have served the request; it is searched from its first.
  void search_from(Range* seed) {
    if (!usable(seed)) return;
    Range* first = seed;
    if (usable(first->before)) {
      first = first->before;
      if (first->lane != &miss_.lane || usable(first->before)) return;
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

  bool found() const { return !best_.ranges.empty(); }

  std::optional<Window> result() && {
    if (!found()) return {};
    return std::move(best_);
  }

 private:
  bool usable(const Range* range) const { return usable_by(miss_, range); }

  /// The window that starts as early as it can in the run's range number `first`.
  void consider(std::size_t first) {
    const Address start = round_up(run_[first]->address, miss_.alignment);
    const Address end = start + miss_.size;
    if (start >= run_[first]->end() || end > run_.back()->end()) return;
    const auto last = static_cast<std::size_t>(
        std::ranges::lower_bound(run_, end, {}, &Range::end) - run_.begin());
    const Bytes before = start - run_[first]->address;
    const Bytes after = run_[last]->end() - end;
    const Bytes outside = (is_hole(run_[first]) ? before : 0) + (is_hole(run_[last]) ? after : 0);
    const Bytes missing = unmapped_before_[last + 1] - unmapped_before_[first] - outside;
    const auto rank = std::tuple(missing, before + after, start);
    if (found() && rank >= best_rank_) return;
    best_rank_ = rank;
    best_ = Window{start, missing, {&run_[first], &run_[last] + 1}};
  }

  const Miss& miss_;
  std::vector<Range*> run_;
  std::vector<Bytes> unmapped_before_;
  Window best_;
  std::tuple<Bytes, Bytes, Address> best_rank_;
};

}  // namespace

std::optional<Window> find_window(Store& store, const Miss& miss) {
  Search search(miss);
  int looked = 0;
  for (Range* const hole : store.heap.holes(miss.lane.band)) {
    if (++looked > kEnoughHoles && search.found() && !miss.frugal) break;
    search.search_from(hole);
  }
  store.for_each_foreign(miss.lane, [&](Range* range) { search.search_from(range); });
  return std::move(search).result();
}

std::optional<Window> window_at(Store& store, const Miss& miss, Address start) {
  Window window{start};
  const Address end = start + miss.size;
  for (Range* range = store.heap.range_at(start); usable_by(miss, range); range = range->after) {
    // The region may be another than the one that the lane was chosen for, if there was a wait.
    if (range->region->pool != miss.lane.pool || range->region->band != miss.lane.band) break;
    window.ranges.push_back(range);
    if (is_hole(range)) {
      window.missing += std::min(range->end(), end) - std::max(range->address, start);
    }
    if (range->end() >= end) return window;
  }
  return {};
}

}  // namespace tally
