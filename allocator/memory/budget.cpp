#include "allocator/memory/budget.h"

#include "allocator/heap/pool.h"

namespace tally {
namespace {

Journal::Span span_of(const Extent& extent, Address address, Bytes size) {
  return {.band = extent.band,
          .paged = extent.paged,
          .address = address,
          .size = size,
          .stream = static_cast<std::uintptr_t>(extent.stream),
          .pool = name_of(extent.pool)};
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

void Budget::add_span(const Extent& extent, Address address, Bytes size) {
  if (extent.pool != nullptr) extent.pool->reserved += size;
  journal_.add_span(span_of(extent, address, size));
}

void Budget::remove_span(const Extent& extent, Address address, Bytes size) {
  journal_.remove_span(span_of(extent, address, size));
  if (extent.pool != nullptr) extent.pool->reserved -= size;
}

}  // namespace tally
