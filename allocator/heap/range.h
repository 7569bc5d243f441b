// The unit of bookkeeping: a run of addresses in one state.
// Invariant: an extent's ranges tile it, in address order. Lock: the device lock.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>

#include "accounting/tag.h"
#include "accounting/tally.h"
#include "backends/backend.h"

namespace tally {

/// Logical time on one device; see "Epochs" in streams/fences.h. Epoch 0 is before all work.
using Epoch = std::uint64_t;
inline constexpr Epoch kNoEpoch = std::numeric_limits<Epoch>::max();

/// Small requests get addresses and pages of their own, so that they do not pin large pages.
using Band = std::uint8_t;
inline constexpr Band kSmallBand = 0;
inline constexpr Band kLargeBand = 1;
inline constexpr Band kBands = 2;

inline Band band_of(Bytes size) {
  return size <= kMiB ? kSmallBand : kLargeBand;
}

/// Below this a block of the large band is *medium*. From here on PyTorch gives it its own segment.
inline constexpr Bytes kLeastLarge = 10 * kMiB;

/// Which address reservations a request may add pages to. Medium and large requests share the large
/// band's free list, so either can use what the other has freed. But they grow apart, or each
/// medium block that stays would pin the pages of large neighbours that have gone.
enum class Zone : std::uint8_t { kSmall, kMedium, kLarge };
inline constexpr std::size_t kZones = 3;

struct FreeList;
struct Pool;
struct Range;
class RangeList;
class SegmentSource;
class StreamState;

/// The addresses [from, to).
struct Span {
  Address from = 0;
  Address to = 0;

  Bytes size() const { return to - from; }
};

/// One address reservation backed by pages, or one segment.
struct Extent {
  Address base = 0;
  Bytes size = 0;
  Band band = kSmallBand;
  bool paged = false;
  /// If it is paged: where the hole at its end begins, and the list that its holes are in.
  Address top = 0;
  RangeList* holes = nullptr;
  int device = 0;                    ///< The back end's device that it came from.
  Stream stream = Stream::kDefault;  ///< The stream of the request that it was made for.
  std::uint64_t serial = 0;
  Pool* pool = nullptr;
  std::shared_ptr<SegmentSource> source;  ///< Null for the back end's own memory.
  Range* first = nullptr;
  Region region = nullptr;  ///< That of all its blocks.
  /// Its pages are in host memory. They go back together, once `host_users` is 0.
  bool on_host = false;
  int host_users = 0;  ///< Its live and pending blocks, and one while it is being brought back.
  bool held_on_host = false;  ///< It belongs to something paused, so it is not brought back.

  Span span() const { return {base, base + size}; }
};

/// A stream that uses a block. Once the block is freed, it waits for the work queued there so far.
struct Use {
  StreamState* stream = nullptr;
  Use* next = nullptr;
};

enum class RangeState : std::uint8_t {
  kLive,      ///< Handed out.
  kPending,   ///< Freed, and waiting for its uses or for a capture to end.
  kFree,      ///< In its free list's index.
  kHole,      ///< Addresses with nothing behind them.
  kStale,     ///< The old address of moved pages, to be unmapped.
  kLeaving,   ///< Idle memory on its way back to the driver, which a miss may still take.
  kSetAside,  ///< An idle part of paused pages or of host pages, which no miss may take.
  kClaimed,   ///< In no list: one thread is working on it.
};

struct Range {
  Address address = 0;
  Bytes size = 0;
  Range* before = nullptr;  ///< Neighbours in the extent.
  Range* after = nullptr;
  Range* previous = nullptr;  ///< Links of whichever list or table holds ranges in this state.
  Range* next = nullptr;
  /// Null for a hole, a stale range, or leaving memory that several streams had parts of.
  FreeList* free_list = nullptr;
  Extent* extent = nullptr;
  Bytes requested = 0;  ///< While live or pending.
  Epoch epoch = 0;      ///< Unless live: that of the latest free of this memory.
  Tag tag = nullptr;    ///< While live or pending.
  Site site = nullptr;  ///< Likewise.
  Use* uses = nullptr;
  std::uint16_t bin = 0;
  /// For a pool's live block: the StreamState::capture_number() when it was allocated.
  std::uint16_t capture = 0;
  /// While free: neither this range nor any after it in its bin has a whole page.
  bool no_whole_page = false;
  RangeState state = RangeState::kClaimed;
  /// A pool's pinned block that a graph reads or writes at each replay. The host could overwrite it
  /// at any time if it were reused, so once freed it stays pending while the pool is referenced.
  bool captured = false;
  Place place = Place::kDevice;  ///< Of a live or pending block. kDevice in every other state.

  Address end() const { return address + size; }
  Span span() const { return {address, end()}; }
  Span part_in(Span it) const { return {std::max(address, it.from), std::min(end(), it.to)}; }

  bool is_whole_extent() const { return before == nullptr && after == nullptr; }
  bool is_block() const { return state == RangeState::kLive || state == RangeState::kPending; }

  bool fits(Bytes wanted, Bytes alignment) const {
    return round_up(address, alignment) - address + wanted <= size;
  }
};

inline bool is_hole(const Range* range) {
  return range != nullptr && range->state == RangeState::kHole;
}

/// An intrusive list, newest first. Iteration survives the removal of the current range.
class RangeList {
 public:
  class Iterator {
   public:
    explicit Iterator(Range* range) : range_(range), next_(range ? range->next : nullptr) {}
    Range* operator*() const { return range_; }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return range_ == other.range_; }

   private:
    Range* range_;
    Range* next_;
  };

  Iterator begin() const { return Iterator(head_); }
  Iterator end() const { return Iterator(nullptr); }
  Range* front() const { return head_; }
  bool empty() const { return head_ == nullptr; }

  void push(Range* range) {
    range->previous = nullptr;
    range->next = head_;
    if (head_ != nullptr) head_->previous = range;
    head_ = range;
  }

  void remove(Range* range) {
    (range->previous != nullptr ? range->previous->next : head_) = range->next;
    if (range->next != nullptr) range->next->previous = range->previous;
  }

 private:
  Range* head_ = nullptr;
};

}  // namespace tally
