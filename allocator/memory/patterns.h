// Patterns in a job's misses that call for other pages. Lock: the device lock.
#pragma once

#include <utility>

#include "accounting/tally.h"
#include "allocator/heap/range.h"

namespace tally {

/// Notices that a job is piling blocks up and freeing next to nothing, as it does while it loads a
/// model. Such blocks lie side by side with no gaps, so larger pages cost them nothing. But when
/// the large ones leave, a smaller neighbour that stays would keep their pages in use.
class Accumulation {
 public:
  /// A request for `size` bytes has missed. Says where it should add pages.
  Zone note_miss(const Tally& tally, Bytes size) {
    const Bytes allocated =
        excess(tally.allocated_ever, std::exchange(allocated_ever_, tally.allocated_ever));
    const Bytes freed = excess(tally.freed_ever, std::exchange(freed_ever_, tally.freed_ever));
    piled_up_ = freed > allocated / 8 ? 0 : piled_up_ + allocated;

    if (band_of(size) == kSmallBand) return Zone::kSmall;
    if (size >= kLeastLarge) {
      room_for_neighbours_ = size / 2;
      return Zone::kLarge;
    }
    // A long run of medium blocks is a heap of its own kind, and not the neighbours of a large one.
    const bool neighbour = size <= room_for_neighbours_;
    room_for_neighbours_ = excess(room_for_neighbours_, size);
    return neighbour && under_way() ? Zone::kMedium : Zone::kLarge;
  }

  bool under_way() const { return piled_up_ >= 512 * kMiB; }

 private:
  Bytes allocated_ever_ = 0;
  Bytes freed_ever_ = 0;
  Bytes piled_up_ = 0;
  Bytes room_for_neighbours_ = 0;
};

/// Notices blocks that grow by being copied into a slightly larger one, as a cache of keys and
/// values does at each token. Each freed block is then a little too small for the next request.
/// Packed tightly, they would have to be moved again and again.
class GrowingBlocks {
 public:
  /// A free range of this size, or more, is nearly large enough for a request of `size`.
  static Bytes nearly(Bytes size) { return size - size / 8; }

  /// A request has only just failed to fit in a free range. Says whether that has now happened to
  /// several of about its size in a row.
  bool note_near_miss(Bytes size) {
    const Bytes last = std::exchange(last_size_, size);
    repeats_ = size >= nearly(last) && last >= nearly(size) ? repeats_ + 1 : 0;
    return repeats_ >= 3;
  }

 private:
  Bytes last_size_ = 0;
  std::uint64_t repeats_ = 0;
};

}  // namespace tally
