// Finds out, from the graph that is being captured, when a stream has come after all the uses of a
// freed block. No event can show that during a capture, so the block would otherwise stay pending
// until the capture ends. This is PyTorch's `graph_capture_record_stream_reuse`.
// Lock: the device lock. Its driver calls are quick, and are made under it.
#pragma once

#include <map>
#include <unordered_set>
#include <vector>

#include "allocator/streams/stream_state.h"

namespace tally {

class GraphOrder {
 public:
  explicit GraphOrder(Backend& backend) : backend_(backend) {}

  /// A pool's block has been freed in the capture that it was allocated in, and is now pending.
  void note_free(Range& block);
  /// A block is no longer pending.
  void forget(Range* block) { freed_.erase(block->address); }

  /// The pending blocks of `stream`, which is capturing, that its next work will come after.
  std::vector<Range*> passed_by(StreamState& stream);

 private:
  struct Freed {
    Range* block = nullptr;
    std::uint64_t capture = 0;
    std::vector<GraphNode> last_uses;
  };

  /// Adds these nodes, and all that come before them. False if those do not include `tail_`.
  bool extend_passed(const StreamState& stream, std::vector<GraphNode> left);

  Backend& backend_;
  std::map<Address, Freed> freed_;
  // The stream that asked last, its last nodes at that time, and all that it had come after.
  const StreamState* stream_ = nullptr;
  std::uint64_t capture_ = 0;
  std::vector<GraphNode> tail_;
  std::unordered_set<GraphNode> passed_;
};

}  // namespace tally
