// Finds a live block by its address: a hash table chained through the ranges themselves.
// Invariant: there are at least as many buckets as blocks. Lock: the device's.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "allocator/range.h"

namespace tally {

class LiveTable {
 public:
  /// Promises a later insert() that cannot fail, or a cancel().
  void make_room() {
    if (count_ == buckets_.size()) grow();
    ++count_;
  }
  void cancel() { --count_; }

  void insert(Range* block) { block->next = std::exchange(bucket(block->address), block); }

  Range* find(Address address) { return *link(address); }

  void erase(Range* block) {
    *link(block->address) = block->next;
    --count_;
  }

  std::size_t size() const { return count_; }

 private:
  static constexpr int kFirstBits = 10;

  // Fibonacci hashing: block addresses differ only in their middle bits.
  Range*& bucket(Address address) { return buckets_[(address * 0x9E3779B97F4A7C15) >> shift_]; }

  Range** link(Address address) {
    Range** at = &bucket(address);
    while (*at != nullptr && (*at)->address != address) at = &(*at)->next;
    return at;
  }

  [[gnu::noinline]] void grow() {
    const std::vector<Range*> old = std::exchange(buckets_, std::vector<Range*>(count_ * 2));
    --shift_;
    for (Range* chain : old) {
      while (chain != nullptr) insert(std::exchange(chain, chain->next));
    }
  }

  std::vector<Range*> buckets_ = std::vector<Range*>(std::size_t{1} << kFirstBits);
  int shift_ = 64 - kFirstBits;
  std::size_t count_ = 0;
};

}  // namespace tally
