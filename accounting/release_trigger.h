// Decides when one device's cache goes back to the driver, and how much of it stays.
//
// A release is due when the bytes freed since the last one reach the threshold. The strict policy
// then keeps nothing. The adaptive policy skips the release unless the job's recent peak has fallen
// clearly below the peak for which the cache was bought, and then keeps what the recent peak needs.
// A skipped release stays owed and is reviewed as peaks age, so a job that shrinks and then frees
// little still gets its memory back. "Recent" lengthens whenever released memory is soon bought
// back.
//
// Lock: the mutex of the Account whose Tally is passed in.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

#include "accounting/nanos.h"
#include "accounting/tally.h"

namespace tally {

enum class ReleasePolicy : std::uint8_t { kStrict, kAdaptive };

class ReleaseTrigger {
 public:
  /// A threshold of 0 turns releases off.
  void configure(Bytes threshold, ReleasePolicy policy);
  ReleasePolicy policy() const { return policy_; }

  void note_allocation(const Tally& tally) { raise_to(peak_, tally.allocated); }

  /// The cache has taken `size` more bytes from the device.
  void note_growth(Bytes size, Nanos now);

  bool crossed(const Tally& tally) const { return tally.freed_since_release >= next_crossing_; }

  /// Whether a skipped release is owed, so that review_due() is worth a look at the clock.
  bool owed() const { return owed_; }
  bool review_due(Nanos now) const { return owed_ && now - window_start_ >= window_; }

  /// At a crossing or a review: how many reserved bytes to keep, or nothing to keep them all.
  std::optional<Bytes> decide(const Tally& tally, Nanos now);

  /// The release was skipped. Counts it if the threshold was crossed, and arms the next crossing.
  void skip(Tally& tally);

  /// A release ran, for whatever reason, and took `size` bytes out of the cache.
  void count_release(Tally& tally, Bytes size, Nanos now);

 private:
  static constexpr Nanos kShortestWindow = std::chrono::seconds(10);
  static constexpr Nanos kLongestWindow = std::chrono::seconds(320);
  static constexpr int kSoonInWindows = 8;

  void arm(Bytes from);
  Bytes recent_peak() const { return std::max(peak_, earlier_peak_); }

  Bytes next_crossing_ = kUnlimited;
  Bytes peak_ = 0;          // of allocated bytes, in this window
  Bytes earlier_peak_ = 0;  // in the window before
  Bytes bought_for_ = 0;    // the peak that the present cache was sized by
  Bytes threshold_ = 0;
  ReleasePolicy policy_ = ReleasePolicy::kStrict;
  bool owed_ = false;
  bool just_released_ = false;
  Nanos window_ = kShortestWindow;
  Nanos window_start_{};
  Nanos released_at_{};
  Bytes until_bought_back_ = 0;  // growth that would undo half of the last release
};

}  // namespace tally
