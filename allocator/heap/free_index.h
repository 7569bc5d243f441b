// Free ranges by size: a two-level segregated fit. The classes only index; they round no request.
// Invariant: a bin's bit is set exactly when the bin has a range, and a level's when one of its
// bins does. Lock: the device lock.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <tuple>

#include "allocator/heap/range.h"

namespace tally {

/// No range, request or alignment is larger.
inline constexpr Bytes kLargestBlock = Bytes{1} << 55;

class FreeIndex {
 public:
  /// The range at the top of an extent counts as the largest, so it is the last to be cut up. It
  /// can grow in place, but not once a block that stays has been put in it.
  void insert(Range* range) {
    const unsigned bin = range->end() == range->extent->top ? kTopBin : bin_of(range->size);
    range->bin = static_cast<std::uint16_t>(bin);
    range->no_whole_page = false;
    bins_[bin].push(range);
    occupied_[bin / kSteps] |= 1U << (bin % kSteps);
    levels_ |= std::uint64_t{1} << (bin / kSteps);
  }

  void remove(Range* range) {
    const unsigned bin = range->bin;
    bins_[bin].remove(range);
    if (!bins_[bin].empty()) return;
    occupied_[bin / kSteps] &= ~(1U << (bin % kSteps));
    if (occupied_[bin / kSteps] == 0) levels_ &= ~(std::uint64_t{1} << (bin / kSteps));
  }

  /// A close fit, in constant time. It can overlook one in a crowded bin; see search().
  Range* find(Bytes size) const {
    // Jobs ask for the same sizes again and again, so the request's own bin often has an exact fit.
    const unsigned bin = bin_of(size);
    if (Range* const range = best_of(bin, size)) return range;
    const unsigned larger = next_bin(bin + 1);
    return larger < kBins ? best_of(larger, size) : nullptr;
  }

  /// Finds a fit, if there is any among the first `most` ranges of each bin that are not `shunned`.
  template <typename Predicate>
  Range* search(Bytes size, Bytes alignment, Predicate shunned, std::size_t most = SIZE_MAX) const {
    for (unsigned bin = next_bin(bin_of(size)); bin < kBins; bin = next_bin(bin + 1)) {
      std::size_t looked = 0;
      for (Range* const range : bins_[bin]) {
        if (shunned(*range)) continue;
        if (looked++ == most) break;
        if (range->fits(size, alignment)) return range;
      }
    }
    return nullptr;
  }

  /// The smallest fit, and of equal ones the first in the oldest segment. The choice depends
  /// neither on the order of earlier frees nor on the addresses that the driver gave. So ranks that
  /// make the same requests of a pool get the same offsets, as symmetric memory and NCCL need.
  Range* best_fit(Bytes size, Bytes alignment) const {
    const auto rank = [](const Range* it) {
      return std::tuple(it->size, it->extent->serial, it->address);
    };
    Range* best = nullptr;
    for (unsigned bin = next_bin(bin_of(size)); bin < kBins && best == nullptr;
         bin = next_bin(bin + 1)) {
      for (Range* const range : bins_[bin]) {
        if (range->fits(size, alignment) && (best == nullptr || rank(range) < rank(best))) {
          best = range;
        }
      }
    }
    return best;
  }

  /// Visits at least the ranges of `least` bytes or more, smaller bins first.
  template <typename Visit>
  void for_each(Bytes least, Visit visit) const TALLY_NO_LOCK_ANALYSIS {
    for (unsigned bin = next_bin(bin_of(least)); bin < kBins; bin = next_bin(bin + 1)) {
      for (Range* const range : bins_[bin]) visit(range);
    }
  }

  /// Visits up to `most` ranges, larger bins first.
  template <typename Visit>
  void for_each_of_largest(std::size_t most, Visit visit) const {
    for (std::uint64_t levels = levels_; levels != 0; levels ^= std::bit_floor(levels)) {
      const auto level = static_cast<unsigned>(std::bit_width(levels)) - 1;
      for (std::uint32_t steps = occupied_[level]; steps != 0; steps ^= std::bit_floor(steps)) {
        const auto step = static_cast<unsigned>(std::bit_width(steps)) - 1;
        for (Range* const range : bins_[level * kSteps + step]) {
          if (most-- == 0) return;
          visit(range);
        }
      }
    }
  }

  /// What a search for whole pages has found in one range.
  enum class Found : std::uint8_t { kNoPage, kSome, kEnough };

  /// Like for_each(), for a visitor that looks for whole pages. It skips most of the ranges in
  /// which an earlier search found none, and stops with true once the visitor has enough.
  template <typename Visit>
  bool find_pages(Bytes least, Visit visit) const {
    for (unsigned bin = next_bin(bin_of(least)); bin < kBins; bin = next_bin(bin + 1)) {
      Range* unmarked = bins_[bin].front();
      Range* range = unmarked;
      for (; range != nullptr && !range->no_whole_page; range = range->next) {
        const Found found = visit(range);
        if (found == Found::kEnough) return true;
        if (found == Found::kSome) unmarked = range->next;
      }
      for (; unmarked != range; unmarked = unmarked->next) unmarked->no_whole_page = true;
    }
    return false;
  }

  bool empty() const { return levels_ == 0; }

  /// Whether the bitmaps and the bins agree with the ranges' sizes.
  bool valid() const {
    for (unsigned bin = 0; bin < kBins; ++bin) {
      if ((next_bin(bin) == bin) == bins_[bin].empty()) return false;
      for (const Range* const range : bins_[bin]) {
        if (range->bin != bin || (bin != kTopBin && bin_of(range->size) != bin)) return false;
      }
    }
    return true;
  }

 private:
  // Each power of two is cut into 32 steps, so sizes in one bin differ by about 3% at most.
  static constexpr unsigned kStepBits = 5;
  static constexpr unsigned kSteps = 1U << kStepBits;
  static constexpr unsigned kUnitBits = 6;
  static constexpr unsigned kLevels = std::bit_width(kLargestBlock) - kUnitBits - kStepBits + 2;
  static constexpr unsigned kBins = kLevels * kSteps;
  static constexpr unsigned kTopBin = kBins - 1;
  static constexpr int kLookAtMost = 8;

  static unsigned bin_of(Bytes size) {
    const Bytes units = size >> kUnitBits;
    const auto shift = static_cast<unsigned>(std::bit_width(units | kSteps)) - kStepBits - 1;
    return shift * kSteps + static_cast<unsigned>(units >> shift);
  }

  /// The first bin from `bin` on that has a range, or kBins.
  unsigned next_bin(unsigned bin) const {
    if (bin >= kBins) return kBins;
    unsigned level = bin / kSteps;
    std::uint32_t steps = occupied_[level] & (~0U << (bin % kSteps));
    if (steps == 0) {
      const std::uint64_t higher = levels_ & (~std::uint64_t{1} << level);
      if (higher == 0) return kBins;
      level = static_cast<unsigned>(std::countr_zero(higher));
      steps = occupied_[level];
    }
    return level * kSteps + static_cast<unsigned>(std::countr_zero(steps));
  }

  Range* best_of(unsigned bin, Bytes size) const {
    Range* best = nullptr;
    Range* range = bins_[bin].front();
    for (int looked = 0; range != nullptr && looked < kLookAtMost; ++looked, range = range->next) {
      if (range->size == size) return range;
      if (range->size > size && (best == nullptr || range->size < best->size)) best = range;
    }
    return best;
  }

  std::uint64_t levels_ = 0;
  std::array<std::uint32_t, kLevels> occupied_{};
  std::array<RangeList, kBins> bins_{};
};

/// The free ranges that one stream may reuse at once, in one band, one pool and one region.
struct FreeList {
  StreamState* stream = nullptr;
  Pool* pool = nullptr;  ///< Null for ordinary memory.
  Band band = kSmallBand;
  Region region = nullptr;
  bool stocked = false;  ///< See StockedLists.
  int misses = 0;        ///< Those under way, which keep it from being destroyed.
  Bytes live = 0;        ///< In the blocks that came from here.
  Bytes peak_live = 0;
  FreeList* next_stocked = nullptr;
  FreeIndex index;
  RangeList holes;  ///< In a pool, each free list has address reservations of its own.
};

/// A free list for each band.
struct FreeLists : std::array<FreeList, kBands> {
  FreeLists(StreamState* stream, Pool* pool, Region region = nullptr) {
    for (Band band = 0; band < kBands; ++band) (*this)[band] = {stream, pool, band, region};
  }
  FreeLists(const FreeLists&) = delete;
  FreeLists& operator=(const FreeLists&) = delete;
};

}  // namespace tally
