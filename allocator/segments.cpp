#include "allocator/segments.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace tally {
namespace {

using State = Range::State;

/// What a driver takes for a segment in any case.
constexpr Bytes kSegmentUnit = 2 * kMiB;

bool wholly_idle(const Region& region) {
  if (region.paged || region.registrations > 0) return false;
  for (const Range* range = region.first; range != nullptr; range = range->after) {
    if (range->state != State::kFree) return false;
  }
  return true;
}

}  // namespace

Bytes Segments::size_for(const Miss& miss) const {
  const Bytes padding = miss.alignment > store_.unit || loosely_aligned_ ? miss.alignment : 0;
  const Bytes least = round_up(miss.size + padding, kSegmentUnit);
  const Pool* const pool = miss.lane.pool;
  if (miss.lane.band == kSmallBand || (pool != nullptr && pool->unsplit)) return least;
  // Ranks that register a user's pool with one another need the same segments in it, however much
  // room each has. These are the sizes that PyTorch would ask the user's allocator for.
  if (pool != nullptr && pool->source != nullptr) {
    return miss.size > kMiB && miss.size < 10 * kMiB ? std::max(least, 20 * kMiB) : least;
  }
  if (miss.frugal) return least;
  // Memory cannot move between segments, so a larger one serves more of the requests to come:
  // middling requests share one, and the others leave room for a slightly larger successor.
  // A pool goes by its own size alone, as there may be hundreds.
  const Bytes heap = pool != nullptr ? pool->reserved : store_.tally.reserved;
  const Bytes shared = std::min(256 * kMiB, round_up(heap / 16, kSegmentUnit));
  if (least * 2 <= shared) return shared;
  // Where little lies idle, blocks are being kept, and room beside them would be lost.
  if (pool != nullptr || store_.tally.cached() < least / 2) return least;
  return round_up(least, std::max(kSegmentUnit, std::bit_floor(least) / 8));
}

Address Segments::allocate(const Region& region) {
  if (region.source == nullptr) {
    return store_.device == kPinnedHost
               ? store_.backend.allocate_pinned(region.device, region.size)
               : store_.backend.allocate_segment(region.device, region.size);
  }
  const Address base = region.source->allocate(region.size);
  if (base == 0) throw Error(Errc::kOutOfMemory, "the pool's own allocator is out of memory");
  return base;
}

void Segments::free(const Region& region) {
  if (region.source != nullptr) {
    region.source->free(region.base, region.size);
  } else if (store_.device == kPinnedHost) {
    store_.backend.free_pinned(region.device, region.base);
  } else {
    store_.backend.free_segment(region.device, region.base);
  }
}

Range* Segments::buy(Lock& lock, const Miss& miss) {
  for (;;) {
    Pool* const pool = miss.lane.pool;
    const Bytes size = size_for(miss);
    if (size > store_.room()) return nullptr;
    Heap::Detached region = heap_.make_region({.size = size,
                                               .band = miss.lane.band,
                                               .device = store_.ordinal(),
                                               .stream = miss.lane.stream->handle,
                                               .pool = pool,
                                               .source = pool != nullptr ? pool->source : nullptr});
    const Nanos start = store_.backend.now();
    {
      store_.promised += size;
      const absl::Cleanup kept = [&] { store_.promised -= size; };
      const Unlocked buying(lock);
      region->base = allocate(*region);
    }
    store_.count_growth(size, start);
    store_.journal.gained(*region, region->base, size);
    if (pool != nullptr) ++pool->regions;
    Range* const range = heap_.give(heap_.add_region(std::move(region), store_.unit), miss.lane, 0);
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
    if (region->pool != nullptr) whole->epoch = store_.clock.epoch();
    heap_.list(whole, State::kDraining);
    drained += region->size;
  }
  return drained;
}

void Segments::reclaim(const Miss& miss) {
  Range* best = nullptr;
  for (Range* const range : heap_.draining()) {
    if (!range->region->paged && range->region->band == miss.lane.band && miss.may_take(*range) &&
        range->fits(miss.size, miss.alignment) && (best == nullptr || range->size < best->size)) {
      best = range;
    }
  }
  if (best == nullptr) return;
  heap_.unlist(best);
  heap_.give(best, miss.lane, best->epoch);
}

bool Segments::ready(const Range& range, Epoch safe) {
  // A pool's blocks, unlike others, become free while their stream is in debt.
  const bool in_debt = range.region->pool != nullptr && range.lane != nullptr &&
                       range.lane->stream->debt != kNoEpoch;
  return !range.region->paged && range.epoch <= safe && !in_debt;
}

bool Segments::any_ready() const {
  const Epoch safe = store_.clock.safe();
  for (const Range* const range : heap_.draining()) {
    if (ready(*range, safe)) return true;
  }
  return false;
}

void Segments::free_drained(Lock& lock) {
  // The driver may hand the addresses out again at once, so the regions leave the heap first.
  std::vector<Heap::Detached> regions;
  regions.reserve(heap_.regions().size());
  const Epoch safe = store_.clock.safe();
  for (Range* const range : heap_.draining()) {
    if (!ready(*range, safe)) continue;
    store_.journal.lost(*range->region, range->region->base, range->region->size);
    heap_.unlist(range);
    regions.push_back(heap_.remove_region(range));
  }
  ++leaving_;
  for (Heap::Detached& detached : regions) {
    Region& region = *detached;
    const Nanos start = store_.backend.now();
    const bool freed = attempt([&] {
      const Unlocked freeing(lock);
      free(region);
      region.source.reset();
    });
    if (freed) {
      store_.journal.returned(region.size, store_.backend.now() - start);
      if (region.pool != nullptr) --region.pool->regions;
    } else {
      store_.journal.gained(region, region.base, region.size);
      Range* const whole = heap_.add_region(std::move(detached), store_.unit);
      heap_.list(whole, State::kDraining);
    }
  }
  --leaving_;
}

}  // namespace tally
