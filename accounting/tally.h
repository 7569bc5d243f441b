// The counts of one device, or a sum of such counts.
// Invariant: requested <= allocated. For a caching allocator, allocated + pending is at most
// reserved + paused + overflowed.
// Lock: the owning Account's mutex.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/bytes.h"

namespace tally {

/// Where a block's contents are.
enum class Place : std::uint8_t {
  kDevice,
  kPaused,      ///< In a copy on the host, or nowhere. The block must not be touched.
  kOverflowed,  ///< In host pages that the device can reach: the block has *overflowed*.
};

struct Tally {
  Bytes requested = 0;  ///< Live blocks, as they were asked for.
  Bytes allocated = 0;  ///< Live blocks, rounded up to the heap's unit.
  Bytes pending = 0;    ///< Freed blocks that wait for another stream or for a capture to end.
  Bytes reserved = 0;   ///< Held from the device.
  Bytes peak_requested = 0;
  Bytes peak_allocated = 0;
  Bytes peak_reserved = 0;
  Bytes freed_since_release = 0;  ///< In requested bytes: what the threshold is compared with.

  // Totals, which only grow.
  Bytes allocated_ever = 0;
  Bytes freed_ever = 0;
  Bytes returned_ever = 0;  ///< Given back to the device.
  std::uint64_t allocations = 0;
  std::uint64_t frees = 0;
  std::uint64_t releases = 0;
  std::uint64_t releases_deferred = 0;  ///< Put off by a capture. They count again when they run.
  std::uint64_t releases_skipped = 0;   ///< Due, but the adaptive policy kept the cache.
  std::uint64_t pages_moved = 0;
  std::uint64_t out_of_memory_errors = 0;

  // Levels again: the live and pending blocks that are not on the device.
  Bytes paused = 0;
  Bytes overflowed = 0;
  Bytes peak_overflowed = 0;

  void count_allocation(Bytes asked, Bytes size) {
    requested += asked;
    allocated += size;
    allocated_ever += size;
    ++allocations;
    raise_to(peak_requested, requested);
    raise_to(peak_allocated, allocated);
  }

  void count_free(Bytes asked, Bytes size) {
    requested -= asked;
    allocated -= size;
    freed_ever += size;
    freed_since_release += asked;
    ++frees;
  }

  void count_growth(Bytes size) {
    reserved += size;
    peak_reserved = std::max(peak_reserved, reserved);
  }

  void count_return(Bytes size) {
    reserved -= size;
    returned_ever += size;
  }

  void count_release() {
    ++releases;
    freed_since_release = 0;
  }

  /// Held from the device, and neither live nor pending.
  Bytes cached() const { return excess(reserved + paused + overflowed, allocated + pending); }
  /// The allocated bytes that take up device memory.
  Bytes on_device() const { return excess(allocated, paused + overflowed); }

  bool operator==(const Tally&) const = default;
};

inline constexpr std::array kTallyLevels{
    &Tally::requested,     &Tally::allocated,           &Tally::pending,
    &Tally::reserved,      &Tally::peak_requested,      &Tally::peak_allocated,
    &Tally::peak_reserved, &Tally::freed_since_release, &Tally::paused,
    &Tally::overflowed,    &Tally::peak_overflowed};

inline constexpr std::array kTallyTotals{&Tally::allocated_ever,
                                         &Tally::freed_ever,
                                         &Tally::returned_ever,
                                         &Tally::allocations,
                                         &Tally::frees,
                                         &Tally::releases,
                                         &Tally::releases_deferred,
                                         &Tally::releases_skipped,
                                         &Tally::pages_moved,
                                         &Tally::out_of_memory_errors};

static_assert(sizeof(Tally) == (kTallyLevels.size() + kTallyTotals.size()) * sizeof(Bytes),
              "every count is a level or a total");

/// Peaks are summed too: a sum's peak is what its devices would need if they all peaked at once.
inline Tally& operator+=(Tally& sum, const Tally& part) {
  for (const auto count : kTallyLevels) sum.*count += part.*count;
  for (const auto count : kTallyTotals) sum.*count += part.*count;
  return sum;
}

}  // namespace tally
