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

void Memory::count_growth(Bytes size, Start since) {
  const Start end = start();
  journal.count_growth(size, end.now - since.now);
  headroom.note_growth(size, end.stopwatch - since.stopwatch, end.now);
  on_growth_(size, end.now);
}

void Memory::count_return(Bytes size, Start since) {
  const Start end = start();
  journal.count_given_to_others(headroom.note_return(size, end.stopwatch - since.stopwatch));
  journal.count_return(size, end.now - since.now);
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
  const Start since = start();
  const Address until = driver.transact_pages(
      [&]() TALLY_REQUIRES(mapping_lock) { return table.unmap_all(range->address, range->end()); });
  journal.count_driver_time(driver.backend.now() - since.now);
  if (until == range->address) {
    heap.make_hole(range);
  } else {
    if (until < range->end()) {
      attempt([&]() TALLY_REQUIRES(device_lock) { heap.make_hole(heap.split(range, until)); });
    }
    range->free_list = nullptr;
    heap.list(range, RangeState::kStale);
  }
  release_unmapped(driver.backend.stopwatch() - since.stopwatch);
}

void Memory::release_unmapped(Nanos unmapping_took) {
  if (!table.has_unmapped()) return;
  Start since = start();
  since.stopwatch -= unmapping_took;
  driver.transact_pages([this]() TALLY_REQUIRES(mapping_lock) { table.release_unmapped(); });
  count_held(since);
}

void Memory::count_held(Start since) {
  const Bytes held = table.held();
  if (held > counted_) count_growth(held - counted_, since);
  if (held < counted_) count_return(counted_ - held, since);
  if (held == counted_) journal.count_driver_time(driver.backend.now() - since.now);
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
