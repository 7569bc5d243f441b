#include "allocator/memory/budget.h"

#include "allocator/heap/pool.h"

namespace tally {
namespace {

Journal::Span span_of(const Region& region, Address address, Bytes size) {
  return {.band = region.band,
          .paged = region.paged,
          .address = address,
          .size = size,
          .stream = static_cast<std::uintptr_t>(region.stream),
          .pool = name_of(region.pool)};
}

}  // namespace

void Budget::count_growth(Bytes size, Nanos start) {
  const Nanos now = backend_.now();
  journal_.count_growth(size, now - start);
  on_growth_(size, now);
}

void Budget::count_return(Bytes size, Nanos start) {
  journal_.count_return(size, backend_.now() - start);
}

void Budget::add_span(const Region& region, Address address, Bytes size) {
  if (region.pool != nullptr) region.pool->reserved += size;
  journal_.add_span(span_of(region, address, size));
}

void Budget::remove_span(const Region& region, Address address, Bytes size) {
  journal_.remove_span(span_of(region, address, size));
  if (region.pool != nullptr) region.pool->reserved -= size;
}

}  // namespace tally
