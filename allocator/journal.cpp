#include "allocator/journal.h"

#include "allocator/pool.h"
#include "allocator/stream_clock.h"

namespace tally {

void Journal::pool_created(PoolName name) {
  if (name != PoolName{}) census_.reserved_by_pool[name];
}

void Journal::last_pool_dropped(PoolName name) {
  census_.reserved_by_pool.erase(name);
}

void Journal::gained(const Region& region, Address address, Bytes size) {
  census_.reserved.bands[region.band].add(size);
  if (!region.paged) census_.segments.add(region.band, 1);
  if (Pool* const pool = region.pool) {
    pool->reserved += size;
    if (pool->name != PoolName{}) census_.reserved_by_pool.at(pool->name).add(region.band, size);
  }
  tell(region.paged ? Kind::kMap : Kind::kBuySegment, region, address, size);
}

void Journal::lost(const Region& region, Address address, Bytes size) {
  tell(region.paged ? Kind::kUnmap : Kind::kFreeSegment, region, address, size);
  census_.reserved.bands[region.band].remove(size);
  if (!region.paged) census_.segments.remove(region.band, 1);
  if (Pool* const pool = region.pool) {
    pool->reserved -= size;
    if (pool->name != PoolName{}) census_.reserved_by_pool.at(pool->name).remove(region.band, size);
  }
}

void Journal::bought(Bytes size, Nanos taken) {
  tally_.count_growth(size);
  census_.reserved.all.add(size);
  census_.purchases.add(taken);
  note(Kind::kGrow, size);
}

void Journal::returned(Bytes size, Nanos taken) {
  tally_.count_return(size);
  returned_in_all_ += size;
  census_.reserved.all.remove(size);
  census_.returns.add(taken);
  note(Kind::kReturn, size);
}

void Journal::tell(MemoryEvent event) const {
  event.device = device_;
  event.allocated = tally_.allocated;
  event.reserved = tally_.reserved;
  for (Observer* const observer : observers_) observer->observe(event);
}

void Journal::tell(Kind kind, const Range& block, std::optional<Stream> stream) const {
  tell({.kind = kind,
        .address = block.address,
        .size = block.size,
        .requested = block.requested,
        .stream = static_cast<std::uintptr_t>(stream.value_or(block.lane->stream->handle)),
        .pool = name_of(block.lane->pool),
        .tag = block.tag});
}

void Journal::tell(Kind kind, const Region& region, Address address, Bytes size) const {
  tell({.kind = kind,
        .address = address,
        .size = size,
        .requested = size,
        .stream = static_cast<std::uintptr_t>(region.stream),
        .pool = name_of(region.pool)});
}

}  // namespace tally
