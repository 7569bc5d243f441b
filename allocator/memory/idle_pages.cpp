#include "allocator/memory/idle_pages.h"

#include <algorithm>
#include <vector>

#include "base/attempt.h"

namespace tally {
namespace {

constexpr Bytes kUnmappedAtOnce = 32 * kMiB;

/// `cursor` is a range at or after the page. Gives the leaving range that the page is now in.
Range* mark_page(Heap& heap, Range* cursor, Span span) {
  heap.reserve_cuts(2);
  while (cursor->address >= span.to) cursor = cursor->before;
  Range* page = heap.cut(cursor, std::max(cursor->address, span.from), span.to);
  while (page->address > span.from) {
    Range* const front = heap.cut(page->before, page->before->part_in(span).from, page->address);
    heap.join(front, page);
    page = front;
  }
  if (Range* const after = page->after; after != nullptr && after->state == RangeState::kLeaving &&
                                        after->free_list == page->free_list &&
                                        after->epoch == page->epoch) {
    heap.unlist(after);
    heap.join(page, after);
  }
  heap.list(page, RangeState::kLeaving);
  return page;
}

bool is_empty(const Range* first) {
  return is_hole(first) && first->is_whole_extent();
}

// The driver may hand the addresses out again at once, so the extent leaves the heap first.
void drop_extent(Memory& memory, Range* hole) TALLY_BOTH_LOCKS {
  Heap::Detached it(memory.heap, hole);
  const auto call = [&] { memory.driver.backend.unreserve(it->device, it->base, it->size); };
  if (memory.driver.transact_pages([&] { return attempt(call); }))
    return memory.pools.remove_extent(it->pool);
  memory.heap.make_hole(memory.heap.add_extent(std::move(it), memory.granule));
}

}  // namespace

Bytes mark_idle_pages(Memory& memory, Streams& streams, Quota quota) {
  const Bytes granule = memory.granule;
  if (quota.wanted < (quota.at_least ? 1 : granule)) return 0;
  // A page may be idle although several streams each hold a part of it, so this goes by runs.
  struct Run : Span {
    Range* last = nullptr;
  };
  const auto is_free = [](const Range* it) { return it && it->state == RangeState::kFree; };
  std::vector<Run> runs;
  streams.for_each_free(0, [&](Range* last) {
    if (!last->extent->paged || is_free(last->after)) return;
    const Range* first = last;
    while (is_free(first->before)) first = first->before;
    if (last->end() - first->address >= granule)
      runs.push_back({{first->address, last->end()}, last});
  });

  // What stays should be in few long runs, so the short ones go first, each from its end.
  std::ranges::sort(runs, {}, [](const Run& run) { return std::pair(run.size(), run.from); });
  Bytes marked = 0;
  Bytes idle = 0;
  for (Run& run : runs) {
    idle += run.size();
    for (Span page{run.to}; page.from > run.from;) {
      page = memory.table.span_at(page.from - 1);
      if (page.from < run.from || page.to > run.to || spares(quota.spared, page)) continue;
      if (quota.at_least ? marked >= quota.wanted : page.size() > quota.wanted - marked) break;
      marked += page.size();
      run.last = mark_page(memory.heap, run.last, page);
    }
  }
  if (marked > 0) memory.policy.note_release(marked, idle - marked);
  return marked;
}

void take_back_pages(Memory& memory, const Search& search) {
  FreeList& own = search.free_list;
  std::vector<Range*> ranges;
  for (Range* const range : memory.heap.all(RangeState::kLeaving)) {
    const bool other_band_of_pool = own.pool != nullptr && range->free_list != &own;
    if (range->extent->paged && search.may_take(*range) && !other_band_of_pool)
      ranges.push_back(range);
  }
  std::ranges::sort(ranges, {}, [&](const Range* range) {
    return std::pair(range->extent->band != own.band, kUnlimited - range->size);
  });

  Bytes wanted = search.size;
  for (Range* const range : ranges) {
    if (wanted == 0) break;
    const Extent& extent = *range->extent;
    FreeList& heir = own.pool != nullptr ? own : own.stream->free_lists(extent.region)[extent.band];
    wanted = excess(wanted, memory.hand_over(range, wanted, heir));
  }
}

void return_pages(Memory& memory, Clearance clearance, Slice& slice) {
  Heap& heap = memory.heap;
  const bool had_host_pages = heap.has_stale_host_pages();
  // Only a holder of the mapping lock takes a paged range out of these lists.
  std::vector<Range*> ranges;
  for (const RangeState state : {RangeState::kStale, RangeState::kLeaving}) {
    for (Range* const range : heap.all(state)) {
      if (range->extent->paged && clearance.allows(*range)) ranges.push_back(range);
    }
  }
  for (Range* const range : ranges) {
    for (bool more = true; more && slice.allows_more();) {
      // A few pages from the range's end, so that the slice is not overrun by much.
      const Address from =
          memory.table.span_at(range->end() - std::min(range->size, kUnmappedAtOnce)).from;
      more = from > range->address;
      const bool leaving = range->state == RangeState::kLeaving;
      Range* const piece = heap.cut(range, std::max(from, range->address), range->end());
      if (leaving) memory.remove_span(*piece->extent, piece->span());
      const Nanos start = memory.driver.backend.stopwatch();
      memory.discard(piece);
      if (leaving) memory.policy.note_return(memory.driver.backend.stopwatch() - start);
    }
  }
  if (ranges.empty()) memory.release_unmapped();
  if (had_host_pages) drop_empty_host_extents(memory);
}

void drop_empty_extents(Memory& memory) {
  std::vector<Range*> empty;
  for (auto& [base, it] : memory.heap.extents) {
    if (is_empty(it.first) && (it.pool == nullptr || it.pool->released)) empty.push_back(it.first);
  }
  for (Range* const hole : empty) drop_extent(memory, hole);
}

void drop_empty_extents(Memory& memory, std::span<const Pool* const> pools) {
  std::vector<Range*> empty;
  for (const Pool* const pool : pools) {
    for (const auto& [key, free_lists] : pool->free_lists) {
      for (const FreeList& free_list : free_lists) {
        for (Range* const hole : free_list.holes) {
          if (is_empty(hole)) empty.push_back(hole);
        }
      }
    }
  }
  for (Range* const hole : empty) drop_extent(memory, hole);
}

void drop_empty_host_extents(Memory& memory) {
  for (Range* const hole : memory.heap.host_holes) {
    if (is_empty(hole)) drop_extent(memory, hole);
  }
}

}  // namespace tally
