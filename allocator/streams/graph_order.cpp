#include "allocator/streams/graph_order.h"

#include <algorithm>

namespace tally {

void GraphOrder::note_free(Range& block) {
  const StreamState& own = *block.free_list->stream;
  const std::optional<CaptureTail> own_tail = backend_.capture_tail(own.device_, own.handle_);
  if (!own_tail) return;
  Freed freed{&block, own_tail->capture};
  for (const Use* use = block.uses; use != nullptr; use = use->next) {
    const StreamState& user = *use->stream;
    if (!user.captured_itself() || user.belongs_to_other_thread()) return;
    const std::optional<CaptureTail> tail = backend_.capture_tail(user.device_, user.handle_);
    if (!tail || tail->capture != freed.capture || tail->partly) return;
    freed.last_uses.insert(freed.last_uses.end(), tail->nodes.begin(), tail->nodes.end());
  }
  freed_[block.address] = std::move(freed);
}

// A program may replace a stream's dependencies in the middle of a capture.
bool GraphOrder::extend_passed(const StreamState& stream, std::vector<GraphNode> left) {
  stream_ = nullptr;  // in case the driver fails half way
  std::vector<GraphNode> not_reached = tail_;
  while (!left.empty()) {
    const GraphNode node = left.back();
    left.pop_back();
    std::erase(not_reached, node);
    if (!passed_.insert(node).second) continue;
    const std::vector<GraphNode> before = backend_.dependencies_of(stream.device_, node);
    left.insert(left.end(), before.begin(), before.end());
  }
  return not_reached.empty();
}

std::vector<Range*> GraphOrder::passed_by(StreamState& stream) {
  if (freed_.empty()) return {};
  std::optional<CaptureTail> tail = backend_.capture_tail(stream.device_, stream.handle_);
  if (!tail) return {};
  if (stream_ != &stream || capture_ != tail->capture || !extend_passed(stream, tail->nodes)) {
    passed_.clear();
    tail_.clear();
    extend_passed(stream, tail->nodes);
  }
  stream_ = &stream;
  capture_ = tail->capture;
  tail_ = std::move(tail->nodes);
  std::vector<Range*> blocks;
  for (const auto& [address, it] : freed_) {
    if (it.block->free_list->stream == &stream && it.capture == capture_ &&
        std::ranges::all_of(it.last_uses,
                            [this](GraphNode use) { return passed_.contains(use); })) {
      blocks.push_back(it.block);
    }
  }
  return blocks;
}

}  // namespace tally
