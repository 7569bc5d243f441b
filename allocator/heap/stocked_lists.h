// The free lists outside the pools that have ranges. A miss looks for other streams' memory here,
// so its cost does not grow with the number of streams. A list that has run empty is dropped when
// it is next met. Lock: the device lock.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "allocator/heap/free_index.h"

namespace tally {

class StockedLists {
 public:
  /// `list` has just been given a range.
  void note(FreeList& list) {
    if (!list.stocked && list.pool == nullptr) [[unlikely]] {
      push(list);
    }
  }

  /// Up to `most` lists that have ranges. If there are more, the next call goes on with those.
  std::vector<FreeList*> next(std::size_t most) {
    std::vector<FreeList*> lists;
    lists.reserve(std::min(most, count_));
    for (std::size_t left = count_; left > 0 && lists.size() < most; --left) {
      if (FreeList* const list = rotate()) lists.push_back(list);
    }
    return lists;
  }

  /// After this, an empty free list may be destroyed.
  void drop_empty() {
    for (std::size_t left = count_; left > 0; --left) rotate();
  }

 private:
  void push(FreeList& list) {
    list.stocked = true;
    (count_++ > 0 ? last_->next_stocked : first_) = &list;
    last_ = &list;
  }

  /// Moves the first list to the back and gives it, or drops it if it is empty.
  FreeList* rotate() {
    FreeList& list = *std::exchange(first_, first_->next_stocked);
    --count_;
    list.stocked = false;
    if (list.index.empty()) return nullptr;
    push(list);
    return &list;
  }

  FreeList* first_ = nullptr;
  FreeList* last_ = nullptr;
  std::size_t count_ = 0;
};

}  // namespace tally
