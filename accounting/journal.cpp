#include "accounting/journal.h"

namespace tally {

void Journal::begin_pending(Block block) {
  tally_.pending += block.size;
  if (block.on_device) statistics_.blocks.began_pending(block.band, block.size, block.requested);
}

void Journal::end_pending(Block block) {
  tally_.pending -= block.size;
  if (block.on_device) statistics_.blocks.ended_pending(block.band, block.size, block.requested);
}

void Journal::count_relocation(Place from, Place to, Bytes size) {
  if (from != Place::kDevice) (from == Place::kPaused ? tally_.paused : tally_.overflowed) -= size;
  if (to != Place::kDevice) (to == Place::kPaused ? tally_.paused : tally_.overflowed) += size;
  raise_to(tally_.peak_overflowed, tally_.overflowed);
}

void Journal::count_crossing(Block block, bool pending) {
  BlockCounts& counts = statistics_.blocks;
  if (block.on_device) counts.allocated(block.band, block.size, block.requested);
  if (block.on_device == pending) counts.freed(block.band, block.size, block.requested);
  if (!pending) return;
  block.on_device ? counts.began_pending(block.band, block.size, block.requested)
                  : counts.ended_pending(block.band, block.size, block.requested);
}

void Journal::add_span(const Span& span) {
  statistics_.reserved.bands[span.band].add(span.size);
  if (!span.paged) statistics_.segments.add(span.band, 1);
  if (span.pool != PoolName{}) statistics_.reserved_by_pool.at(span.pool).add(span.band, span.size);
  publish_span(span.paged ? Kind::kMap : Kind::kAllocateSegment, span);
}

void Journal::remove_span(const Span& span) {
  publish_span(span.paged ? Kind::kUnmap : Kind::kFreeSegment, span);
  statistics_.reserved.bands[span.band].remove(span.size);
  if (!span.paged) statistics_.segments.remove(span.band, 1);
  if (span.pool != PoolName{}) {
    statistics_.reserved_by_pool.at(span.pool).remove(span.band, span.size);
  }
}

void Journal::count_growth(Bytes size, Nanos taken) {
  tally_.count_growth(size);
  statistics_.reserved.all.add(size);
  statistics_.driver_allocations.add(taken);
  count_driver_time(taken);
  publish_size(Kind::kGrow, size);
}

void Journal::count_return(Bytes size, Nanos taken) {
  tally_.count_return(size);
  returned_in_all_ += size;
  statistics_.reserved.all.remove(size);
  statistics_.driver_frees.add(taken);
  count_driver_time(taken);
  publish_size(Kind::kReturn, size);
}

void Journal::count_move(std::size_t pages, Bytes size) {
  tally_.pages_moved += pages;
  publish_size(Kind::kMove, size);
}

void Journal::add_pool(PoolId id, PoolName name) {
  if (name != PoolName{}) statistics_.reserved_by_pool[name];
  publish({.kind = Kind::kPoolCreate, .pool = name, .named = {.pool = id}});
}

void Journal::note_pool_released(PoolId id) {
  publish({.kind = Kind::kPoolRelease, .named = {.pool = id}});
}

void Journal::remove_pool_name(PoolName name) {
  statistics_.reserved_by_pool.erase(name);
}

void Journal::count_release(Bytes size) {
  tally_.count_release();
  publish_size(Kind::kRelease, size);
}

void Journal::count_out_of_memory(const MemoryEvent& request, Bytes room) {
  ++tally_.out_of_memory_errors;
  note_limit(room);
  publish(request);
  refresh_mirror();
}

void Journal::publish_size(Kind kind, Bytes size) {
  publish({.kind = kind, .size = size, .requested = size});
}

void Journal::publish_span(Kind kind, const Span& span) {
  publish({.kind = kind,
           .address = span.address,
           .size = span.size,
           .requested = span.size,
           .stream = span.stream,
           .pool = span.pool});
}

}  // namespace tally
