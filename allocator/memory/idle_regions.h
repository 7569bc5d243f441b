// Hands on the memory of regions that have no blocks left, so that a program may have a region for
// each request.
//
// An address reservation with no block in it changes its region as a whole, with its pages in place
// and no call to the driver. A region that then has nothing is forgotten in time.
//
// Locks: the device lock and the mapping lock.
#pragma once

#include "allocator/heap/heap.h"
#include "allocator/heap/miss.h"
#include "allocator/streams/stream_table.h"

namespace tally {

class IdleRegions {
 public:
  /// Gives the request's region, or ordinary memory, the idle reservation that suits it best.
  void hand_over_to(const Miss& miss, Heap& heap, StreamTable& streams);

 private:
  Extent* choose(const Miss& miss, Heap& heap);
  void forget_empty(Region spared, Heap& heap, StreamTable& streams);

  Region last_looked_at_ = nullptr;
  std::size_t most_regions_ = 0;  // before the empty ones are looked for
};

}  // namespace tally
