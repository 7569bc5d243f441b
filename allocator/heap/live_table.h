// Finds a live block by its address: a hash table chained through the ranges themselves.
// Invariant: there are at least as many buckets as blocks. Lock: the device lock.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "allocator/heap/range.h"

namespace tally {

class LiveTable {
 public:
  /// Promises a later insert() that cannot fail, or a cancel().
  void make_room() {
    while (!try_to_make_room()) grow();
  }
  bool try_to_make_room() {
    if (room_ == 0) return false;
    --room_;
    return true;
  }
  void cancel() { ++room_; }

  void insert(Range* block) { block->next = std::exchange(bucket(block->address), block); }

  /// The link to the block that starts at `address`, or a null one. It holds until the next change.
  Range*& entry(Address address) {
    Range** at = &bucket(address);
    while (*at != nullptr && (*at)->address != address) at = &(*at)->next;
    return *at;
  }

  void erase(Range*& entry) {
    entry = entry->next;
    ++room_;
  }

 private:
  static constexpr int kFirstBits = 10;

  // Fibonacci hashing: block addresses differ only in their middle bits.
  Range*& bucket(Address address) { return buckets_[(address * 0x9E3779B97F4A7C15) >> shift_]; }

  [[gnu::noinline]] void grow() {
    const std::vector<Range*> old =
        std::exchange(buckets_, std::vector<Range*>(buckets_.size() * 2));
    room_ += old.size();
    --shift_;
    for (Range* chain : old) {
      while (chain != nullptr) insert(std::exchange(chain, chain->next));
    }
  }

  std::vector<Range*> buckets_ = std::vector<Range*>(std::size_t{1} << kFirstBits);
  int shift_ = 64 - kFirstBits;
  std::size_t room_ = buckets_.size();
};

}  // namespace tally
