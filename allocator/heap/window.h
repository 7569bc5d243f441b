// Finds where a request that missed should go. A *window* is a span of addresses for it, made of
// holes and of free ranges that it may take. The best one needs the least memory mapped into it.
// Changes nothing. Lock: the device lock.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "allocator/heap/heap.h"
#include "allocator/heap/miss.h"

namespace tally {

struct Window {
  Address start = 0;
  Bytes missing = 0;           ///< How much of the request lies in holes.
  std::vector<Range*> ranges;  ///< Those that it overlaps, in address order.
};

/// Every window includes a hole or another stream's free range, as the request's own free list
/// would have served it otherwise. So the search starts from those.
class WindowSearch {
 public:
  /// Searches around the holes.
  WindowSearch(Heap& heap, const Search& search);

  /// `seed` is a hole, or another stream's free range.
  void search_around(Range* seed);

  std::optional<Window> best() &&;

 private:
  bool found() const { return !best_.ranges.empty(); }
  void search_around(const RangeList& holes);

  void consider(std::size_t first);

  const Search& search_;
  const RangeList& own_holes_;
  std::vector<Range*> run_;             // usable neighbours, in address order
  std::vector<Bytes> unmapped_before_;  // the bytes in holes before each of those
  Window best_;
  std::tuple<Bytes, Bytes, Address> best_rank_;
};

/// The holes of the address reservations that a request grows in.
RangeList& holes_for(Heap& heap, const Miss& miss);

/// A window in the largest hole, with up to `headroom` unmapped bytes on each side. The blocks that
/// later reuse it, and those that reuse the memory before it, can then grow in place.
std::optional<Window> window_with_headroom(Heap& heap, const Search& search, Bytes headroom,
                                           Bytes granule);

/// The window that starts at `start`, if the request may have all of it.
std::optional<Window> window_at(Heap& heap, const Search& search, Address start);

}  // namespace tally
