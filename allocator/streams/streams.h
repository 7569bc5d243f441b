// Owns all that one cache knows of the work on its device, and keeps that in step with the heap.
// Lock: the device lock.
#pragma once

#include "allocator/heap/graph_memory.h"
#include "allocator/streams/pending_blocks.h"

namespace tally {

class Streams {
 public:
  Streams(DeviceDriver& driver, Heap& heap, bool durable)
      : table(driver, durable),
        graphs(driver.gate(), driver.index),
        captures(driver, table),
        fences(driver, table, captures),
        pending(driver.backend, heap, table, captures, fences) {}

  StreamTable table TALLY_GUARDED_BY(device_lock);
  GraphMemory graphs TALLY_GUARDED_BY(device_lock);
  Captures captures TALLY_GUARDED_BY(device_lock);
  Fences fences;
  PendingBlocks pending TALLY_GUARDED_BY(device_lock);

  /// Visits at least the free ranges of `least` bytes or more, outside the pools.
  void for_each_free(Bytes least, absl::FunctionRef<void(Range*)> visit)
      TALLY_REQUIRES(device_lock) {
    for (const StreamState& stream : table) stream.for_each_free(least, visit);
  }
  /// See GraphMemory::review().
  void review_graphs(Heap& heap) TALLY_REQUIRES(device_lock);

  // A program may make a stream for each request, and nobody tells us when one is destroyed.

  /// Whether the table has grown enough since the last forget_idle() for another to be worth it.
  bool too_many() const TALLY_REQUIRES(device_lock) { return table.named() > most_named_; }
  /// Forgets the streams that are no longer in use, once the default stream may take their ranges.
  void forget_idle(Heap& heap) TALLY_REQUIRES(device_lock);

 private:
  std::size_t most_named_ = 16;
};

}  // namespace tally
