// How a Pager gives idle pages, old mappings and empty reservations back to the driver.
#include <algorithm>

#include "allocator/memory/pager.h"
#include "base/attempt.h"

namespace tally {
namespace {

using State = Range::State;

constexpr Bytes kUnmappedAtOnce = 32 * kMiB;

bool is_empty(const Extent& extent) {
  return is_hole(extent.first) && extent.first->after == nullptr;
}

void add_empty_extents(const Pool& pool, std::vector<Range*>& empty) {
  for (const auto& [key, free_lists] : pool.free_lists) {
    for (const FreeList& free_list : free_lists) {
      for (Range* const hole : free_list.holes) {
        if (is_empty(*hole->extent)) empty.push_back(hole);
      }
    }
  }
}

}  // namespace

Bytes Pager::drain(Bytes wanted, bool at_least, const GraphMemory* spared) {
  if (wanted < (at_least ? 1 : granule_)) return 0;
  // A page may be idle although several streams each hold a part of it, so this goes by runs.
  struct Run {
    Range* last = nullptr;
    Address from = 0;
  };
  const auto is_free = [](const Range* range) { return range && range->state == State::kFree; };
  std::vector<Run> runs;
  streams_.for_each_free(0, [&](Range* last) {
    if (!last->extent->paged || is_free(last->after)) return;
    const Range* first = last;
    while (is_free(first->before)) first = first->before;
    if (last->end() - first->address >= granule_) runs.push_back({last, first->address});
  });
  // What stays should be in few long runs, so the short ones go first, each from its end.
  std::ranges::sort(runs, {},
                    [](const Run& run) { return std::pair(run.last->end() - run.from, run.from); });
  Bytes drained = 0;
  for (const Run& run : runs) {
    Range* cursor = run.last;
    const Address to = cursor->end();
    for (Address end = to; end > run.from;) {
      const Address at = table_.start_of(end - 1);
      const PageTable::Page& page = table_.page_at(at);
      end = at;
      if (at < run.from || at + page.size > to) continue;
      if (spared != nullptr && spared->keeps(Span{at, at + page.size})) continue;
      if (at_least ? drained >= wanted : page.size > wanted - drained) break;
      drained += page.size;
      cursor = drain_page(cursor, at, at + page.size);
    }
  }
  if (drained > 0) move_budget_.note_release();
  return drained;
}

Bytes Pager::drain(Pool& pool, const GraphMemory* spared) {
  std::vector<Range*> ranges;
  pool.for_each_free(granule_, [&](Range* range) {
    if (range->extent->paged && (spared == nullptr || !spared->keeps(*range)))
      ranges.push_back(range);
  });
  Bytes drained = 0;
  for (Range* const range : ranges) {
    const Address first = table_.start_of(range->address);
    const Address from = first == range->address ? first : page_end(*range, range->address + 1);
    const Address to = page_end(*range, range->end()) == range->end()
                           ? range->end()
                           : table_.start_of(range->end() - 1);
    if (from >= to) continue;
    Range* const pages = heap_.cut(range, from, to);
    // A graph may have been replayed long after the pool's last free.
    pages->epoch = fences_.epoch();
    heap_.list(pages, State::kDraining);
    drained += to - from;
  }
  return drained;
}

Range* Pager::drain_page(Range* cursor, Address from, Address to) {
  heap_.reserve_cuts(2);
  while (cursor->address >= to) cursor = cursor->before;
  Range* page = heap_.cut(cursor, std::max(cursor->address, from), to);
  while (page->address > from) {
    Range* const front =
        heap_.cut(page->before, std::max(page->before->address, from), page->address);
    heap_.join(front, page);
    page = front;
  }
  if (Range* const after = page->after; after != nullptr && after->state == State::kDraining &&
                                        after->free_list == page->free_list &&
                                        after->epoch == page->epoch) {
    heap_.unlist(after);
    heap_.join(page, after);
  }
  heap_.list(page, State::kDraining);
  return page;
}

Bytes Pager::idle_bytes() const {
  Bytes idle = 0;
  streams_.for_each_free(granule_, [&](const Range* range) TALLY_REQUIRES(mapping_lock) {
    table_.for_each(range->address, range->end(), [&](Address at, const PageTable::Page& page) {
      if (at + page.size <= range->end()) idle += page.size;
      return true;
    });
  });
  return idle;
}

void Pager::take_back(const Miss& miss) {
  std::vector<Range*> ranges;
  for (Range* const range : heap_.draining()) {
    const bool other_band_of_pool =
        miss.free_list.pool != nullptr && range->free_list != &miss.free_list;
    if (range->extent->paged && miss.may_take(*range) && !other_band_of_pool)
      ranges.push_back(range);
  }
  std::ranges::sort(ranges, {}, [&](const Range* range) {
    return std::pair(range->extent->band != miss.free_list.band, kUnlimited - range->size);
  });
  Bytes wanted = miss.size;
  for (Range* const range : ranges) {
    if (wanted == 0) break;
    const Extent& extent = *range->extent;
    FreeList& heir = miss.free_list.pool != nullptr
                         ? miss.free_list
                         : miss.free_list.stream->free_lists(extent.region)[extent.band];
    const Address end = page_end(*range, range->address + std::min(wanted, range->size));
    Range* const taken = heap_.cut(range, range->address, end);
    wanted = excess(wanted, taken->size);
    heap_.give(taken, heir, taken->epoch);
  }
}

void Pager::unmap(Epoch safe, bool pools_too, Slice& slice) {
  const bool had_host_pages = heap_.has_stale_host_pages();
  // Only a holder of the mapping lock takes a paged range out of these lists.
  std::vector<Range*> ranges;
  for (const RangeList& list : {heap_.stale(), heap_.draining()}) {
    for (Range* const range : list) {
      const bool in_pool = range->extent->pool != nullptr && range->state == State::kDraining;
      if (!range->extent->paged || (in_pool && !pools_too) || !can_go(*range, safe)) continue;
      if (!may_have_replays(*range, fences_.waited_for())) ranges.push_back(range);
    }
  }
  for (Range* const range : ranges) {
    for (bool more = true; more && slice.allows_more();) {
      // A few pages from the range's end, so that the slice is not overrun by much.
      const Address from = table_.start_of(range->end() - std::min(range->size, kUnmappedAtOnce));
      more = from > range->address;
      const bool draining = range->state == State::kDraining;
      Range* const piece = heap_.cut(range, std::max(from, range->address), range->end());
      if (draining) budget_.remove_span(*piece->extent, piece->address, piece->size);
      discard(piece);
    }
  }
  if (ranges.empty()) release_unmapped();
  if (had_host_pages) drop_empty_host_extents();
}

void Pager::drop_empty_host_extents() {
  for (Range* const hole : heap_.host_holes()) {
    if (is_empty(*hole->extent)) drop_extent(hole);
  }
}

void Pager::drop_empty_extents() {
  std::vector<Range*> empty;
  for (auto& [base, extent] : heap_.extents()) {
    if (is_empty(extent) && (extent.pool == nullptr || extent.pool->references == 0)) {
      empty.push_back(extent.first);
    }
  }
  for (Range* const whole : empty) drop_extent(whole);
}

void Pager::drop_empty_extents(Pool& pool) {
  std::vector<Range*> empty;
  add_empty_extents(pool, empty);
  for (Range* const whole : empty) drop_extent(whole);
}

void Pager::drop_empty_extents_of_released_pools() {
  std::vector<Range*> empty;
  for (const auto& [id, pool] : pools_.released()) add_empty_extents(pool, empty);
  for (Range* const whole : empty) drop_extent(whole);
}

// The driver may hand the addresses out again at once, so the extent leaves the heap first.
void Pager::drop_extent(Range* whole) {
  Heap::Detached extent(heap_, whole);
  const bool dropped = attempt([&]() TALLY_REQUIRES(device_lock, mapping_lock) {
    const DeviceUnlock calling(mutex_);
    table_.unreserve(extent->base, extent->size);
  });
  if (dropped) return pools_.remove_extent(extent->pool);
  heap_.make_hole(heap_.add_extent(std::move(extent), granule_));
}

}  // namespace tally
