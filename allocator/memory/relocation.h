// The bookkeeping of blocks that leave the device or come back to it.
#pragma once

#include "allocator/heap/heap.h"
#include "allocator/memory/budget.h"
#include "allocator/streams/block_event.h"
#include "allocator/streams/stream_table.h"

namespace tally {

/// For a live or pending block.
inline void relocate(Range& block, Place to, Journal& journal) {
  journal.count_relocation(std::exchange(block.place, to), to, block.size);
  journal.count_crossing(counts_of(block), block.state == Range::State::kPending);
}

/// `span`, which begins with `first`, now has device pages. Its blocks count as being on the device
/// again, and its idle ranges become free. Gives the bytes of its live blocks.
inline Bytes put_on_device(Range& first, Span span, Heap& heap, Journal& journal,
                           StreamTable& streams, Budget& budget) {
  budget.add_span(*first.extent, span.from, span.size());
  Bytes live = 0;
  for (Range* it = &first; it != nullptr && it->address < span.to; it = it->after) {
    if (it->is_block()) {
      const bool was_paused = it->place == Place::kPaused;
      relocate(*it, Place::kDevice, journal);
      if (was_paused) journal.publish(block_event(Journal::Kind::kResumeBlock, *it));
      live += it->state == Range::State::kLive ? it->size : 0;
    } else {
      heap.unlist(it);
      it = heap.give(it, *it->free_list, streams.stamp_free(*it->free_list->stream));
    }
  }
  return live;
}

}  // namespace tally
