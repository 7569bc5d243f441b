// The free of a block that cannot simply go back to its stream's lane: it puts markers on the
// streams that need one, and holds the block until they have passed and its own is not capturing.
// Invariant: the ledger's pending bytes are those of the heap's pending ranges. A pending block
// still counts as a user of its stream. Lock: the device's.
#pragma once

#include "allocator/node_pool.h"
#include "allocator/store.h"

namespace tally {

class PendingBlocks {
 public:
  explicit PendingBlocks(Store& store) : store_(store) {}

  /// `stream` has to pass the block's free before the block is reused.
  void add_use(Range& block, Timeline& stream);

  /// Takes a claimed block that was freed on `caller`, which has just been presented or refreshed.
  /// With `own_may_be_gone`, the handle of the block's own stream is not used.
  void retire(Range* block, Timeline& caller, bool own_may_be_gone);

  /// Gives a stream that has just paid its debt the blocks that were pending for that alone.
  void return_to_own(Timeline& stream);

  /// Frees the blocks whose wait is over, as far as the last poll knows. Gives the epoch that needs
  /// a fence for the others to get on, or 0.
  Epoch settle();

  /// After this, add_use() and retire() cannot fail.
  void make_room() { uses_.reserve(2); }

 private:
  void end_wait(Range* block);
  void finish(Range* block);

  Store& store_;
  NodePool<Use> uses_;
};

}  // namespace tally
