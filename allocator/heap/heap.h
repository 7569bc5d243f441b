// One device's addresses, cut into ranges. Splits and merges on numbers alone: nothing here calls a
// back end or touches the memory.
// To *claim* a range is to take it out of every list, so that no other thread finds it.
// Invariant: no two neighbours are both holes, or both free in the same free list. Lock: the device
// lock.
#pragma once

#include <algorithm>
#include <array>
#include <map>

#include "accounting/journal.h"
#include "allocator/heap/free_index.h"
#include "allocator/heap/node_pool.h"
#include "allocator/heap/range.h"
#include "allocator/heap/stocked_lists.h"

namespace tally {

class Heap {
 public:
  explicit Heap(Journal& its_journal) : journal(its_journal) {}

  Journal& journal;  ///< Is told of the gaps in segments.
  std::map<Address, Extent> extents;
  StockedLists stocked;
  std::map<Region, std::array<RangeList, kZones>> holes;  ///< Those outside the pools.
  RangeList host_holes;  ///< Those beside host pages. No miss looks there.

  /// After this, `count` calls of cut() or carve() cannot fail.
  void reserve_cuts(std::size_t count) { nodes_.reserve(2 * count); }

  /// An extent that is not in the heap yet, or no longer. It holds the host memory that adding it
  /// takes, so memory that the driver has given, or has refused to take back, is never lost to a
  /// std::bad_alloc. It must be destroyed under the device lock.
  class Detached {
   public:
    /// Takes an extent out of the heap. `whole` is listed, and is the extent's only range.
    Detached(Heap& heap, Range* whole) noexcept : nodes_(heap.nodes_) {
      heap.unlist(whole);
      entry_ = heap.extents.extract(whole->extent->base);
    }
    Detached(Detached&&) = default;
    ~Detached() {
      if (!entry_) return;
      entry_.mapped().first->extent = nullptr;
      nodes_.give(entry_.mapped().first);
    }
    Extent& operator*() const { return entry_.mapped(); }
    Extent* operator->() const { return &entry_.mapped(); }

   private:
    friend class Heap;
    using Entry = std::map<Address, Extent>::node_type;
    Detached(Entry entry, NodePool<Range>& nodes) : entry_(std::move(entry)), nodes_(nodes) {}

    Entry entry_;
    NodePool<Range>& nodes_;
  };

  Detached make_extent(Extent extent);
  /// Gives the claimed range that covers the extent from its first multiple of `unit` to its last.
  Range* add_extent(Detached extent, Bytes unit) noexcept;
  /// The range that holds `address`, or null.
  Range* range_at(Address address);

  /// Claims [from, to) of a listed range. If there is anything before `from`, that part keeps the
  /// node, so that several cuts from one range can be made in falling order of address.
  Range* cut(Range* range, Address from, Address to) {
    reserve_cuts(1);
    const RangeState state = range->state;
    unlist(range);
    if (to < range->end()) list(split(range, to), state);
    if (from > range->address) {
      Range* const front = range;
      range = split(front, from);
      list(front, state);
    }
    return range;
  }

  bool has_spare_node() const { return nodes_.has_spare(); }

  /// Claims the first `size` bytes of a free range, which keep its node. Needs a spare node.
  void take_front(Range* range, Bytes size) {
    unlist_free(range);
    if (size < range->size) list_free(split_off(range, range->address + size));
  }

  /// Claims a block from a free range that it fits in.
  Range* carve(Range* range, Bytes size, Bytes alignment) {
    const Address from = round_up(range->address, alignment);
    return cut(range, from, from + size);
  }

  /// Makes a claimed range free in `free_list`, and gives what it has merged into.
  Range* give(Range* range, FreeList& free_list, Epoch epoch) {
    range->free_list = &free_list;
    range->epoch = epoch;
    return merge(range, RangeState::kFree);
  }

  void make_hole(Range* range) {
    range->free_list = nullptr;
    range->epoch = 0;
    merge(range, RangeState::kHole);
  }

  /// In place of give(), for a block that was not on the device.
  void set_aside(Range* block) {
    block->place = Place::kDevice;
    list(block, RangeState::kSetAside);
    if (block->extent->on_host) remove_host_user(*block->extent);
  }
  /// After the last one, the extent's pages become one stale range.
  void remove_host_user(Extent& extent) noexcept;

  /// Puts a claimed range in the list for `state`, without merging.
  void list(Range* range, RangeState state) {
    if (state == RangeState::kFree) return list_free(range);
    range->state = state;
    if (state == RangeState::kHole && range->after == nullptr) range->extent->top = range->address;
    if (state == RangeState::kStale || state == RangeState::kLeaving)
      raise_to(last_leaving_, range->epoch);
    if (state == RangeState::kStale && range->extent->on_host) ++stale_on_host_;
    list_for(*range).push(range);
  }

  /// Claims the whole of a listed range.
  void unlist(Range* range) {
    if (range->state == RangeState::kFree) return unlist_free(range);
    if (range->state == RangeState::kStale && range->extent->on_host) --stale_on_host_;
    list_for(*range).remove(range);
    range->state = RangeState::kClaimed;
  }

  /// Makes one of two claimed neighbours.
  void join(Range* range, Range* after) {
    range->size += after->size;
    if (range->free_list != after->free_list) range->free_list = nullptr;
    range->epoch = std::max(range->epoch, after->epoch);
    range->after = after->after;
    if (range->after != nullptr) range->after->before = range;
    after->extent = nullptr;
    nodes_.give(after);
  }

  /// Cuts a claimed range in two, and gives the part from `at` on.
  Range* split(Range* range, Address at) {
    nodes_.reserve(1);
    return split_off(range, at);
  }

  /// The ranges that are pending, stale, leaving or set aside.
  const RangeList& all(RangeState state) const { return lists_[static_cast<std::size_t>(state)]; }
  /// Whether host pages are waiting to be unmapped.
  bool has_stale_host_pages() const { return stale_on_host_ > 0; }

  /// No stale or leaving range has a later epoch.
  Epoch last_leaving() const {
    return all(RangeState::kStale).empty() && all(RangeState::kLeaving).empty() ? 0 : last_leaving_;
  }

  /// Bytes in each state, counted the slow way. Throws std::logic_error if an invariant is broken.
  std::map<RangeState, Bytes> validate() const;

 private:
  // A range gains its first neighbour or loses its last only while it is claimed.
  static bool is_gap(const Range& it) { return !it.extent->paged && !it.is_whole_extent(); }

  void list_free(Range* range) {
    range->state = RangeState::kFree;
    range->free_list->index.insert(range);
    stocked.note(*range->free_list);
    if (is_gap(*range)) journal.add_gap(range->extent->band, range->size);
  }

  void unlist_free(Range* range) {
    range->state = RangeState::kClaimed;
    range->free_list->index.remove(range);
    if (is_gap(*range)) journal.remove_gap(range->extent->band, range->size);
  }

  // `uses`, `captured` and `place` need no reset: they are cleared before a block becomes free.
  Range* split_off(Range* range, Address at) {
    Range* const rest = nodes_.take();
    rest->address = at;
    rest->size = range->end() - at;
    rest->before = range;
    rest->after = range->after;
    rest->free_list = range->free_list;
    rest->extent = range->extent;
    rest->epoch = range->epoch;
    rest->state = RangeState::kClaimed;
    if (rest->after != nullptr) rest->after->before = rest;
    range->after = rest;
    range->size = at - range->address;
    return rest;
  }

  RangeList& list_for(const Range& range) {
    return range.state == RangeState::kHole ? *range.extent->holes
                                            : lists_[static_cast<std::size_t>(range.state)];
  }

  Range* merge(Range* range, RangeState state) {
    const auto alike = [&](const Range* other) {
      return other != nullptr && other->state == state && other->free_list == range->free_list;
    };
    if (alike(range->after)) {
      unlist(range->after);
      join(range, range->after);
    }
    if (alike(range->before)) {
      Range* const before = range->before;
      unlist(before);
      join(before, range);
      range = before;
    }
    list(range, state);
    return range;
  }

  std::uint64_t extents_ever_ = 0;
  NodePool<Range> nodes_;
  std::array<RangeList, static_cast<std::size_t>(RangeState::kClaimed)> lists_;
  int stale_on_host_ = 0;
  Epoch last_leaving_ = 0;

  // Ranges that range_at() has passed, so that it need not start from an extent's first. Splits and
  // merges do not keep this up to date. Instead a node loses its extent when it is recycled, and an
  // entry is checked before it is used.
  std::map<Address, Range*> landmarks_;
};

/// For the validate() functions.
void require_invariant(bool holds, const char* invariant);

}  // namespace tally
