#include "allocator/memory/segments.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "allocator/heap/pool.h"
#include "allocator/memory/segment_source.h"
#include "base/attempt.h"

namespace tally {
namespace {

using State = Range::State;

/// A driver rounds the size of a segment up to this anyway.
constexpr Bytes kSegmentUnit = 2 * kMiB;

bool wholly_idle(const Region& region) {
  if (region.paged) return false;
  for (const Range* range = region.first; range != nullptr; range = range->after) {
    if (range->state != State::kFree) return false;
  }
  return true;
}

}  // namespace

Segments::Segments(Backend& backend, Device device, DeviceMutex& mutex, Heap& heap,
                   const Tally& tally, Budget& budget, Fences& fences)
    : backend_(backend),
      device_(device),
      mutex_(mutex),
      heap_(heap),
      tally_(tally),
      budget_(budget),
      fences_(fences) {}

Bytes Segments::size_for(const Miss& miss) const {
  const Bytes padding = miss.alignment > unit_ || loosely_aligned_ ? miss.alignment : 0;
  const Bytes least = round_up(miss.size + padding, kSegmentUnit);
  const Pool* const pool = miss.free_list.pool;
  if (miss.free_list.band == kSmallBand || (pool != nullptr && pool->unsplit)) return least;
  // Ranks that register a user's pool with one another need the same segments in it, however much
  // room each has. These are the sizes that PyTorch would ask the user's allocator for.
  if (pool != nullptr && pool->source != nullptr) {
    return miss.size > kMiB && miss.size < 10 * kMiB ? std::max(least, 20 * kMiB) : least;
  }
  if (miss.memory_is_short) return least;
  // Memory cannot move between segments, so a larger one serves more of the requests to come:
  // middling requests share one, and the others leave room for a slightly larger request later.
  // A pool is sized by its own memory and not the device's, as there may be hundreds of pools.
  const Bytes heap = pool != nullptr ? pool->reserved : tally_.reserved;
  const Bytes shared = std::min(256 * kMiB, round_up(heap / 16, kSegmentUnit));
  if (least * 2 <= shared) return shared;
  // If little memory is idle, the job is keeping its blocks, and extra room would go unused.
  if (pool != nullptr || tally_.cached() < least / 2) return least;
  return round_up(least, std::max(kSegmentUnit, std::bit_floor(least) / 8));
}

Address Segments::allocate_memory(const Region& region) {
  if (region.source == nullptr) {
    return device_ == kPinnedHost ? backend_.allocate_pinned(region.device, region.size)
                                  : backend_.allocate_segment(region.device, region.size);
  }
  const Address base = region.source->allocate(region.size);
  if (base == 0) throw Error(Errc::kOutOfMemory, "the pool's own allocator is out of memory");
  return base;
}

void Segments::free_memory(const Region& region) {
  if (region.source != nullptr) {
    region.source->free(region.base, region.size);
  } else if (device_ == kPinnedHost) {
    backend_.free_pinned(region.device, region.base);
  } else {
    backend_.free_segment(region.device, region.base);
  }
}

Range* Segments::allocate(const Miss& miss) {
  for (;;) {
    Pool* const pool = miss.free_list.pool;
    const Bytes size = size_for(miss);
    if (size > budget_.room()) return nullptr;
    Heap::Detached region = heap_.make_region({.size = size,
                                               .band = miss.free_list.band,
                                               .device = ordinal_of(backend_, device_),
                                               .stream = miss.free_list.stream->handle(),
                                               .pool = pool,
                                               .source = pool != nullptr ? pool->source : nullptr});
    const Nanos start = backend_.now();
    {
      const Budget::InFlight in_flight(budget_, size);
      const DeviceUnlock allocating(mutex_);
      region->base = allocate_memory(*region);
    }
    budget_.count_growth(size, start);
    budget_.add_span(*region, region->base, size);
    if (pool != nullptr) ++pool->regions;
    Range* const range = heap_.give(heap_.add_region(std::move(region), unit_), miss.free_list, 0);
    if (range->fits(miss.size, miss.alignment))
      return heap_.carve(range, miss.size, miss.alignment);
    loosely_aligned_ = true;
  }
}

Bytes Segments::drain(Bytes wanted, bool at_least) {
  std::vector<Region*> idle;
  for (auto& [base, region] : heap_.regions()) {
    if ((is_cache(region.pool) || region.pool->references == 0) && wholly_idle(region)) {
      idle.push_back(&region);
    }
  }
  std::ranges::sort(idle, std::greater(),
                    [](const Region* it) { return std::pair(it->size, it->base); });
  Bytes drained = 0;
  Bytes smaller = 0;
  for (const Region* const region : idle) smaller += region->size;
  for (Region* const region : idle) {
    smaller -= region->size;
    const bool needed = at_least && excess(wanted, drained) > smaller;
    if (is_cache(region->pool) && region->size / 2 > excess(wanted, drained) && !needed) continue;
    Range* const whole = region->first;
    heap_.unlist(whole);
    while (Range* const next = whole->after) {
      heap_.unlist(next);
      heap_.join(whole, next);
    }
    // A graph may have been replayed long after the pool's last free.
    if (region->pool != nullptr) whole->epoch = fences_.epoch();
    heap_.list(whole, State::kDraining);
    drained += region->size;
  }
  return drained;
}

void Segments::take_back(const Miss& miss) {
  Range* best = nullptr;
  for (Range* const range : heap_.draining()) {
    if (!range->region->paged && range->region->band == miss.free_list.band &&
        miss.may_take(*range) && range->fits(miss.size, miss.alignment) &&
        (best == nullptr || range->size < best->size)) {
      best = range;
    }
  }
  if (best == nullptr) return;
  heap_.unlist(best);
  heap_.give(best, miss.free_list, best->epoch);
}

bool Segments::ready(const Range& range, Epoch safe) {
  // A pool's blocks, unlike others, become free while their stream still owes an event.
  const bool event_owed = range.region->pool != nullptr && range.free_list != nullptr &&
                          range.free_list->stream->owes_event();
  return !range.region->paged && range.epoch <= safe && !event_owed;
}

bool Segments::any_ready() const {
  const Epoch safe = fences_.safe();
  for (const Range* const range : heap_.draining()) {
    if (ready(*range, safe)) return true;
  }
  return false;
}

void Segments::free_drained() {
  // The driver may hand the addresses out again at once, so the regions leave the heap first.
  std::vector<Heap::Detached> regions;
  regions.reserve(heap_.regions().size());
  const Epoch safe = fences_.safe();
  for (Range* const range : heap_.draining()) {
    if (!ready(*range, safe)) continue;
    budget_.remove_span(*range->region, range->region->base, range->region->size);
    heap_.unlist(range);
    regions.push_back(heap_.remove_region(range));
  }
  ++freeing_threads_;
  for (Heap::Detached& detached : regions) {
    Region& region = *detached;
    const Nanos start = backend_.now();
    const bool freed = attempt([&]() TALLY_REQUIRES(device_lock) {
      const DeviceUnlock freeing(mutex_);
      free_memory(region);
      region.source.reset();
    });
    if (freed) {
      budget_.count_return(region.size, start);
      if (region.pool != nullptr) --region.pool->regions;
    } else {
      budget_.add_span(region, region.base, region.size);
      Range* const whole = heap_.add_region(std::move(detached), unit_);
      heap_.list(whole, State::kDraining);
    }
  }
  --freeing_threads_;
}

}  // namespace tally
