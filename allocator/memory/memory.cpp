#include "allocator/memory/memory.h"

#include "allocator/streams/block_event.h"
#include "base/attempt.h"

namespace tally {
namespace {

Journal::Span span_of(const Extent& extent, Span span) {
  const auto stream = static_cast<std::uintptr_t>(extent.stream);
  return {extent.band, extent.paged, span.from, span.size(), stream, name_of(extent.pool)};
}

}  // namespace

void Memory::count_growth(Bytes size, Nanos start) {
  const Nanos now = driver.backend.now();
  journal.count_growth(size, now - start);
  on_growth_(size, now);
}

void Memory::add_span(const Extent& extent, Span span) {
  if (extent.pool != nullptr) extent.pool->reserved += span.size();
  journal.add_span(span_of(extent, span));
}

void Memory::remove_span(const Extent& extent, Span span) {
  journal.remove_span(span_of(extent, span));
  if (extent.pool != nullptr) extent.pool->reserved -= span.size();
}

Range* Memory::add_addresses(const Extent& extent) {
  Heap::Detached added = heap.make_extent(extent);
  added->paged = true;
  added->device = driver.device.index;
  added->base =
      driver.transact_pages([&] { return driver.backend.reserve(added->device, added->size); });
  Pools::add_extent(added->pool);
  Range* const whole = heap.add_extent(std::move(added), granule);
  heap.make_hole(whole);
  return whole;
}

// What the driver will not unmap stays as a stale range.
void Memory::discard(Range* range) {
  const Nanos start = driver.backend.now();
  const Address until = driver.transact_pages(
      [&]() TALLY_REQUIRES(mapping_lock) { return table.unmap_all(range->address, range->end()); });
  journal.count_driver_time(driver.backend.now() - start);
  if (until == range->address) {
    heap.make_hole(range);
  } else {
    if (until < range->end()) {
      attempt([&]() TALLY_REQUIRES(device_lock) { heap.make_hole(heap.split(range, until)); });
    }
    range->free_list = nullptr;
    heap.list(range, RangeState::kStale);
  }
  release_unmapped();
}

void Memory::release_unmapped() {
  if (!table.has_unmapped()) return;
  map_pages(0, [this]() TALLY_REQUIRES(mapping_lock) { table.release_unmapped(); });
}

void Memory::count_held(Nanos start) {
  const Bytes held = table.held();
  if (held > counted_) count_growth(held - counted_, start);
  if (held < counted_) journal.count_return(counted_ - held, driver.backend.now() - start);
  if (held == counted_) journal.count_driver_time(driver.backend.now() - start);
  counted_ = held;
}

Bytes Memory::hand_over(Range* range, Bytes wanted, FreeList& heir) {
  const Address from = range->address;
  const Address to = std::min(range->end(), page_end(*range, from + std::min(wanted, range->size)));
  Range* const taken = heap.cut(range, from, to);
  heap.give(taken, heir, taken->epoch);
  return to - from;
}

Bytes Memory::put_on_device(Span span, StreamTable& streams) {
  Range* it = heap.range_at(span.from);
  add_span(*it->extent, span);
  Bytes live = 0;
  for (; it != nullptr && it->address < span.to; it = it->after) {
    if (it->is_block()) {
      const bool was_paused = it->place == Place::kPaused;
      relocate(*it, Place::kDevice);
      if (was_paused) journal.publish(block_event(Journal::Kind::kResumeBlock, *it));
      live += it->state == RangeState::kLive ? it->size : 0;
    } else {
      heap.unlist(it);
      it = heap.give(it, *it->free_list, streams.stamp_free(*it->free_list->stream));
    }
  }
  return live;
}

void Memory::relocate(Range& block, Place to) {
  journal.count_relocation(std::exchange(block.place, to), to, block.size);
  journal.count_crossing(counts_of(block), block.state == RangeState::kPending);
}

}  // namespace tally
