#include "allocator/memory/segments.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "allocator/heap/pool.h"
#include "allocator/memory/segment_source.h"
#include "base/attempt.h"

namespace tally {
namespace {

using State = Range::State;

bool wholly_idle(const Extent& extent) {
  if (extent.paged) return false;
  for (const Range* range = extent.first; range != nullptr; range = range->after) {
    if (range->state != State::kFree) return false;
  }
  return true;
}

}  // namespace

Segments::Segments(Backend& backend, Device device, DeviceMutex& mutex, Heap& heap,
                   const Tally& tally, Budget& budget, Pools& pools, Fences& fences)
    : backend_(backend),
      device_(device),
      mutex_(mutex),
      heap_(heap),
      tally_(tally),
      budget_(budget),
      pools_(pools),
      fences_(fences) {}

Bytes Segments::size_for(const Miss& miss) const {
  const Bytes padding = miss.alignment > unit_ || loosely_aligned_ ? miss.alignment : 0;
  const Bytes least = round_up(miss.size + padding, kSegmentUnit);
  const Pool* const pool = miss.free_list.pool;
  if (miss.free_list.band == kSmallBand || (pool != nullptr && pool->unsplit)) return least;
  // Ranks that register a user's pool with one another need the same segments in it, however much
  // room each has.
  const bool may_shrink = miss.memory_is_short && (pool == nullptr || pool->source == nullptr);
  if (device_ == kPinnedHost) return may_shrink ? least : pinned_size_for(least);
  // These are PyTorch's sizes. Larger segments hold less on some jobs, but need a higher limit on
  // most, as they are less often idle as a whole. So do smaller ones, which is why a flush comes
  // first if it would make room for the usual size.
  const Bytes usual = miss.size < kLeastLarge ? std::max(least, 20 * kMiB) : least;
  if (!may_shrink) return usual;
  return miss.no_flush_left || excess(usual, budget_.room()) > idle_bytes() ? least : usual;
}

Bytes Segments::idle_bytes() const {
  Bytes idle = 0;
  for (const auto& [base, extent] : heap_.extents()) {
    if (is_cache(extent.pool) && wholly_idle(extent)) idle += extent.size;
  }
  return idle;
}

// Freeing pinned memory stalls the GPUs, so a segment that the requests have outgrown stays. Powers
// of two keep all such segments together smaller than the largest. A very large buffer is spared
// the rounding as long as nothing shows that buffers come and go.
Bytes Segments::pinned_size_for(Bytes least) const {
  return least > 256 * kMiB && tally_.cached() < least / 2 ? least : std::bit_ceil(least);
}

Address Segments::allocate_memory(const Extent& extent) {
  if (extent.source == nullptr) {
    return device_ == kPinnedHost ? backend_.allocate_pinned(extent.device, extent.size)
                                  : backend_.allocate_segment(extent.device, extent.size);
  }
  const Address base = extent.source->allocate(extent.size);
  if (base == 0) throw Error(Errc::kOutOfMemory, "the pool's own allocator is out of memory");
  return base;
}

void Segments::free_memory(const WaitPass& pass, const Extent& extent) {
  if (extent.source != nullptr) {
    extent.source->free(extent.base, extent.size);
  } else if (device_ == kPinnedHost) {
    backend_.free_pinned(pass, extent.device, extent.base);
  } else {
    backend_.free_segment(pass, extent.device, extent.base);
  }
}

Range* Segments::allocate(const Miss& miss) {
  for (;;) {
    Pool* const pool = miss.free_list.pool;
    const Bytes size = size_for(miss);
    if (size > budget_.room()) return nullptr;
    Heap::Detached extent = heap_.make_extent({.size = size,
                                               .band = miss.free_list.band,
                                               .device = ordinal_of(backend_, device_),
                                               .stream = miss.free_list.stream->handle(),
                                               .pool = pool,
                                               .source = pool != nullptr ? pool->source : nullptr});
    const Nanos start = backend_.now();
    {
      const Budget::InFlight in_flight(budget_, size);
      const DeviceUnlock allocating(mutex_);
      extent->base = allocate_memory(*extent);
    }
    budget_.count_growth(size, start);
    budget_.add_span(*extent, extent->base, size);
    Pools::add_extent(pool);
    Range* const range = heap_.give(heap_.add_extent(std::move(extent), unit_), miss.free_list, 0);
    if (range->fits(miss.size, miss.alignment))
      return heap_.carve(range, miss.size, miss.alignment);
    loosely_aligned_ = true;
  }
}

Bytes Segments::drain(Bytes wanted, bool at_least, const GraphMemory* spared) {
  std::vector<Extent*> idle;
  for (auto& [base, extent] : heap_.extents()) {
    if (!is_cache(extent.pool) || !wholly_idle(extent)) continue;
    if (spared == nullptr || !spared->keeps(Span{base, base + extent.size}))
      idle.push_back(&extent);
  }
  std::ranges::sort(idle, std::greater(),
                    [](const Extent* it) { return std::pair(it->size, it->base); });
  Bytes drained = 0;
  Bytes smaller = 0;
  for (const Extent* const extent : idle) smaller += extent->size;
  for (Extent* const extent : idle) {
    smaller -= extent->size;
    const bool needed = at_least && excess(wanted, drained) > smaller;
    if (extent->size / 2 > excess(wanted, drained) && !needed) continue;
    Range* const whole = extent->first;
    heap_.unlist(whole);
    while (Range* const next = whole->after) {
      heap_.unlist(next);
      heap_.join(whole, next);
    }
    heap_.list(whole, State::kDraining);
    drained += extent->size;
  }
  return drained;
}

// Each free in a released pool comes here, so the gaps that are too small to be a segment are not
// visited. A loosely aligned segment's range is a little smaller than the segment.
Bytes Segments::drain(Pool& pool, const GraphMemory* spared) {
  Bytes drained = 0;
  pool.for_each_free(kSegmentUnit / 2, [&](Range* range) TALLY_REQUIRES(device_lock) {
    if (range->extent->paged || range->before != nullptr || range->after != nullptr) return;
    if (spared != nullptr && spared->keeps(*range)) return;
    heap_.unlist(range);
    // A graph may have been replayed long after the pool's last free.
    range->epoch = fences_.epoch();
    heap_.list(range, State::kDraining);
    drained += range->extent->size;
  });
  return drained;
}

void Segments::take_back(const Miss& miss) {
  if (miss.free_list.region != nullptr) return;
  Range* best = nullptr;
  for (Range* const range : heap_.draining()) {
    if (!range->extent->paged && range->extent->band == miss.free_list.band &&
        miss.may_take(*range) && range->fits(miss.size, miss.alignment) &&
        (best == nullptr || range->size < best->size)) {
      best = range;
    }
  }
  if (best == nullptr) return;
  heap_.unlist(best);
  heap_.give(best, miss.free_list, best->epoch);
}

void Segments::free_drained(const WaitPass& pass, Epoch safe, bool pools_too, Slice& slice) {
  const auto next = [&]() TALLY_REQUIRES(device_lock) -> Range* {
    for (Range* const range : heap_.draining()) {
      const Extent& extent = *range->extent;
      if (!extent.paged && (pools_too || is_cache(extent.pool)) && can_go(*range, safe) &&
          !may_have_replays(*range, fences_.waited_for())) {
        return range;
      }
    }
    return nullptr;
  };
  // Those that the driver refuses, until the others have had their turn.
  std::list<Heap::Detached> refused;
  ++freeing_threads_;
  const absl::Cleanup finish = [&]() TALLY_REQUIRES(device_lock) {
    for (Heap::Detached& extent : refused) {
      budget_.add_span(*extent, extent->base, extent->size);
      Range* const whole = heap_.add_extent(std::move(extent), unit_);
      heap_.list(whole, State::kDraining);
    }
    --freeing_threads_;
  };
  for (Range* range = next(); range != nullptr && slice.allows_more(); range = next()) {
    // The driver may hand the addresses out again at once, so the extent leaves the heap first.
    Extent& extent = *refused.emplace_back(heap_, range);
    budget_.remove_span(extent, extent.base, extent.size);
    const Nanos start = backend_.now();
    const bool freed = attempt([&]() TALLY_REQUIRES(device_lock) {
      const DeviceUnlock freeing(mutex_);
      free_memory(pass, extent);
      extent.source.reset();
    });
    if (!freed) continue;
    budget_.count_return(extent.size, start);
    pools_.remove_extent(extent.pool);
    refused.pop_back();
  }
}

}  // namespace tally
