// Recycles small nodes, so that a warm allocator takes nothing from the host's heap.
// Nodes keep their addresses, and are chained through their `next` member while spare.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

namespace tally {

template <typename Node>
class NodePool {
 public:
  /// After this, there are `count` spare nodes.
  void reserve(std::size_t count) {
    while (spare_count_ < count) grow();
  }

  bool has_spare() const { return spare_ != nullptr; }

  /// Takes a spare node, which has whatever its last user left in it.
  Node* take() {
    Node* const node = spare_;
    spare_ = node->next;
    --spare_count_;
    return node;
  }

  void give(Node* node) {
    node->next = spare_;
    spare_ = node;
    ++spare_count_;
  }

 private:
  using Chunk = std::array<Node, 256>;

  [[gnu::noinline]] void grow() {
    chunks_.push_back(std::make_unique<Chunk>());
    for (Node& node : *chunks_.back()) give(&node);
  }

  Node* spare_ = nullptr;
  std::size_t spare_count_ = 0;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace tally
