#include "allocator/memory/segments.h"

#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "allocator/heap/pool.h"
#include "base/attempt.h"

namespace tally {
namespace {

bool is_idle_cache(const Extent& extent) {
  if (extent.paged || extent.pool != nullptr) return false;
  for (const Range* range = extent.first; range != nullptr; range = range->after) {
    if (range->state != RangeState::kFree) return false;
  }
  return true;
}

/// In whole segments, which a flush would return.
Bytes idle_bytes(const Heap& heap) {
  Bytes idle = 0;
  for (const auto& [base, extent] : heap.extents) idle += is_idle_cache(extent) ? extent.size : 0;
  return idle;
}

}  // namespace

Bytes least_uncut(const Memory& memory, const FreeList& free_list, Bytes size) {
  if (free_list.pool != nullptr || !memory.driver.device.is_gpu()) return kUnlimited;
  // PyTorch lets a request of that size or more have a segment that is up to 20 MiB larger.
  const Bytes most = memory.tuning.max_split_size;
  const Bytes by_setting = size < most ? most : size + 20 * kMiB;
  if (memory.bought_instead >= memory.tally().reserved / (4 * kLeastShareToCut)) return by_setting;
  return std::min(by_setting, kLeastShareToCut * std::max(size, kLeastLarge));
}

Bytes segment_size_for(const Memory& memory, const Search& search) {
  const bool pads = search.alignment > memory.driver.unit || memory.loosely_aligned;
  const Bytes least = round_up(search.size + (pads ? search.alignment : 0), kSegmentUnit);
  const Pool* const pool = search.free_list.pool;
  if (search.free_list.band == kSmallBand || (pool != nullptr && pool->options.unsplit))
    return least;
  // Ranks that register a user's pool with one another need the same segments in it, however much
  // room each has.
  const bool may_shrink = search.memory_is_short() && (pool == nullptr || pool->source == nullptr);
  // Freeing pinned memory stalls the GPUs, so a segment that the requests have outgrown stays.
  // Powers of two keep all such segments together smaller than the largest. A large buffer is
  // spared the rounding as long as nothing shows that buffers come and go.
  if (search.free_list.stream->is_host()) {
    const bool spared = least >= 16 * kMiB && memory.tally().pending < least / 2 &&
                        search.free_list.index.find(least / 2) == nullptr;
    return may_shrink || spared ? least : std::bit_ceil(least);
  }
  // These are PyTorch's sizes. Larger segments hold less on some jobs, but need a higher limit on
  // most, as they are less often idle as a whole. So do smaller ones, which is why a flush comes
  // first if it would make room for the usual size.
  const Bytes usual = search.size < kLeastLarge ? std::max(least, 20 * kMiB) : least;
  if (!may_shrink) return usual;
  if (search.effort >= Effort::kSmallest) return least;
  return excess(usual, memory.room()) > idle_bytes(memory.heap) ? least : usual;
}

Range* allocate_in_segment(Memory& memory, const Search& search) {
  DeviceDriver& driver = memory.driver;
  Heap& heap = memory.heap;
  FreeList& free_list = search.free_list;
  for (Pool* const pool = free_list.pool;; memory.loosely_aligned = true) {
    const Bytes size = segment_size_for(memory, search);
    if (size > memory.room()) return nullptr;
    Heap::Detached extent = heap.make_extent({.size = size,
                                              .band = free_list.band,
                                              .device = driver.current(),
                                              .stream = free_list.stream->handle(),
                                              .pool = pool,
                                              .source = pool != nullptr ? pool->source : nullptr});
    const Memory::Start start = memory.start();
    const auto call = [&] {
      return extent->source ? extent->source->allocate(size)
                            : driver.allocate_segment(extent->device, size);
    };
    extent->base = driver.transact(call, [] {}, size);
    if (extent->base == 0) throw Error(Errc::kOutOfMemory, "the pool's own allocator has run out");
    memory.count_growth(size, start);
    if (search.uncut != kUnlimited && free_list.index.find(search.uncut) != nullptr)
      memory.bought_instead += size;
    memory.add_span(*extent, extent->span());
    Pools::add_extent(pool);
    Range* const range = heap.give(heap.add_extent(std::move(extent), driver.unit), free_list, 0);
    if (range->fits(search.size, search.alignment))
      return heap.carve(range, search.size, search.alignment);
  }
}

Bytes mark_idle_segments(Heap& heap, Quota quota) {
  std::vector<Extent*> idle;
  for (auto& [base, extent] : heap.extents) {
    if (is_idle_cache(extent) && !spares(quota.spared, extent.span())) idle.push_back(&extent);
  }
  std::ranges::sort(idle, std::greater(), [](auto* it) { return std::pair(it->size, it->base); });

  Bytes marked = 0;
  Bytes smaller = 0;
  for (const Extent* const extent : idle) smaller += extent->size;
  for (Extent* const extent : idle) {
    smaller -= extent->size;
    const Bytes left = excess(quota.wanted, marked);
    if (extent->size / 2 > left && (!quota.at_least || left <= smaller)) continue;
    Range* const whole = extent->first;
    heap.unlist(whole);
    while (Range* const next = whole->after) {
      heap.unlist(next);
      heap.join(whole, next);
    }
    heap.list(whole, RangeState::kLeaving);
    marked += extent->size;
  }
  return marked;
}

void take_back_segment(Heap& heap, const Search& search) {
  if (search.free_list.region != nullptr) return;
  Range* best = nullptr;
  for (Range* const range : heap.all(RangeState::kLeaving)) {
    if (!range->extent->paged && range->extent->band == search.free_list.band &&
        search.may_take(*range) && range->fits(search.size, search.alignment) &&
        (best == nullptr || range->size < best->size)) {
      best = range;
    }
  }
  if (best == nullptr) return;
  heap.unlist(best);
  heap.give(best, search.free_list, best->epoch);
}

void return_segments(Memory& memory, const WaitPass& pass, Clearance clearance, Slice& slice) {
  DeviceDriver& driver = memory.driver;
  Heap& heap = memory.heap;
  const auto next = [&]() TALLY_REQUIRES(device_lock) -> Range* {
    for (Range* const range : heap.all(RangeState::kLeaving)) {
      if (!range->extent->paged && clearance.allows(*range)) return range;
    }
    return nullptr;
  };

  // Those that the driver refuses, until the others have had their turn.
  std::list<Heap::Detached> refused;
  const absl::Cleanup put_back = [&]() TALLY_REQUIRES(device_lock) {
    for (Heap::Detached& extent : refused) {
      memory.add_span(*extent, extent->span());
      heap.list(heap.add_extent(std::move(extent), driver.unit), RangeState::kLeaving);
    }
  };

  for (Range* range = next(); range != nullptr && slice.allows_more(); range = next()) {
    // The driver may hand the addresses out again at once, so the extent leaves the heap first.
    Extent& it = *refused.emplace_back(heap, range);
    memory.remove_span(it, it.span());
    const Memory::Start start = memory.start();
    const auto call = [&] {
      it.source ? it.source->free(it.base, it.size) : driver.free_segment(pass, it.device, it.base);
      it.source.reset();
    };
    if (!driver.transact([&] { return attempt(call); })) continue;
    memory.count_return(it.size, start);
    memory.pools.remove_extent(it.pool);
    memory.bought_instead = 0;
    refused.pop_back();
  }
}

}  // namespace tally
