// Frees a block that cannot go straight back to its free list. It records events on the streams
// that need one, and keeps the block *pending* until those have completed and its own stream is not
// capturing.
// Invariant: the ledger's pending bytes are those of the heap's pending ranges. A pending block
// still holds a reference to its stream. Lock: the device lock.
#pragma once

#include "allocator/heap/heap.h"
#include "allocator/heap/node_pool.h"
#include "allocator/streams/fences.h"
#include "allocator/streams/graph_order.h"

namespace tally {

class PendingBlocks {
 public:
  PendingBlocks(Backend& backend, Heap& heap, StreamTable& streams, Captures& captures,
                Fences& fences)
      : heap_(heap),
        streams_(streams),
        captures_(captures),
        fences_(fences),
        graph_order_(backend) {}

  bool reuse_in_graphs = false;  ///< See GraphOrder.

  /// After this, record_use() and free() cannot fail.
  void make_room() { uses_.reserve(2); }

  /// Once the block is freed, it will wait for the work that `stream` has then.
  void record_use(Range& block, StreamState& stream);
  /// Takes a claimed block.
  void free(Range* block, Freer freer);

  /// Gives `stream` back the blocks that were pending only for an event that it owed and has since
  /// recorded, or for uses that it has come after in a graph. Says whether there may have been any.
  bool return_to_own(StreamState& stream);

  /// Makes the blocks whose wait is over free, as far as the last poll knows. Gives the epoch that
  /// has to be fenced for the others to make progress, or 0.
  Epoch free_finished() TALLY_REQUIRES(device_lock);

 private:
  void add_use(Range& block, StreamState& stream);
  void record_event_on(StreamState& stream, const StreamState& caller, const StreamState& own);
  bool return_in_graph(StreamState& stream);
  void end_wait(Range* block);
  void make_free(Range* block);

  Heap& heap_;
  StreamTable& streams_;
  Captures& captures_;
  Fences& fences_;
  NodePool<Use> uses_;
  GraphOrder graph_order_;
};

}  // namespace tally
