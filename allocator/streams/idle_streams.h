// Forgets the streams that are no longer in use, and gives their free ranges to the default stream.
// A program may make a stream for each request, and nobody tells us when one is destroyed.
// Lock: the device lock.
#pragma once

#include "allocator/heap/graph_memory.h"
#include "allocator/heap/heap.h"
#include "allocator/streams/fences.h"

namespace tally {

class IdleStreams {
 public:
  IdleStreams(Heap& heap, const GraphMemory& graph_memory, StreamTable& streams, Fences& fences)
      : heap_(heap), graph_memory_(graph_memory), streams_(streams), fences_(fences) {}

  /// Whether the table has grown enough since the last forget() for another to be worth its time.
  bool too_many() const { return streams_.size() - streams_.bystanders() > most_streams_; }

  /// Keeps a stream whose free ranges the default stream may not take yet.
  void forget() TALLY_REQUIRES(device_lock);

 private:
  void hand_over_free_ranges(StreamState& stream, Epoch safe);

  Heap& heap_;
  const GraphMemory& graph_memory_;
  StreamTable& streams_;
  Fences& fences_;
  std::size_t most_streams_ = 16;
};

}  // namespace tally
