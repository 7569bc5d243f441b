// The last step of a resume, and of bringing blocks back from host pages.
#pragma once

#include "allocator/heap/heap.h"
#include "allocator/memory/budget.h"
#include "allocator/streams/stream_table.h"

namespace tally {

/// `span`, which begins with `first`, now has device pages. Its blocks count as being on the device
/// again, and its idle ranges become free. Gives the bytes of its live blocks.
inline Bytes put_on_device(Range& first, Span span, Heap& heap, Journal& journal,
                           StreamTable& streams, Budget& budget) {
  budget.add_span(*first.extent, span.from, span.size());
  Bytes live = 0;
  for (Range* it = &first; it != nullptr && it->address < span.to; it = it->after) {
    if (it->is_block()) {
      journal.count_relocation(std::exchange(it->place, Place::kDevice), Place::kDevice, it->size);
      live += it->state == Range::State::kLive ? it->size : 0;
    } else {
      heap.unlist(it);
      it = heap.give(it, *it->free_list, streams.stamp_free(*it->free_list->stream));
    }
  }
  return live;
}

}  // namespace tally
