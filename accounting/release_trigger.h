// Decides when one device's cache goes back to the driver, and how much of it stays.
//
// A release is due when the bytes freed since the last one reach the threshold. The strict policy
// then keeps nothing. The adaptive policy releases only if peak usage over the last 10 to 20 s has
// fallen 12.5% below the earlier peak, and it keeps enough for the recent peak. Otherwise it skips
// the release. A skipped release stays *owed* and is reviewed every 10 s, so a job that shrinks and
// then frees little still gets its memory back. That window doubles whenever the job soon needs
// the released memory again.
//
// It only reads the counts. Lock: the mutex of the Account whose Tally is passed in.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

#include "accounting/tally.h"
#include "base/nanos.h"

namespace tally {

enum class ReleasePolicy : std::uint8_t { kStrict, kAdaptive };

class ReleaseTrigger {
 public:
  /// A threshold of 0 turns releases off.
  void configure(Bytes threshold, ReleasePolicy policy);
  ReleasePolicy policy() const { return policy_; }

  void note_allocation(const Tally& tally) { raise_to(peak_, tally.allocated); }

  /// The cache has taken `size` more bytes from the driver.
  void note_growth(Bytes size, Nanos now);

  bool threshold_reached(const Tally& tally) const { return tally.freed_since_release >= due_at_; }

  bool owed() const { return owed_; }
  /// Whether a later review could release more than the last, if no call came until then.
  bool may_release_later(const Tally& tally) const {
    return owed_ && recent_peak() > tally.allocated;
  }
  bool review_due(Nanos now) const { return owed_ && now - window_start_ >= window_; }

  /// When the threshold is reached or a review is due: how many reserved bytes to keep. Gives
  /// nothing if the release should be skipped.
  std::optional<Bytes> decide(const Tally& tally, Nanos now);

  /// The threshold was reached and the release skipped. The next is due after another threshold.
  void note_skip(const Tally& tally);

  /// A release ran, for whatever reason, and took `size` bytes out of the cache.
  void note_release(Bytes size, Nanos now);

 private:
  static constexpr Nanos kShortestWindow = std::chrono::seconds(10);
  static constexpr Nanos kLongestWindow = std::chrono::seconds(320);
  static constexpr int kSoonInWindows = 8;

  void count_from(Bytes freed);
  Bytes recent_peak() const { return std::max(peak_, earlier_peak_); }

  Bytes due_at_ = kUnlimited;  // in bytes freed since the last release
  Bytes peak_ = 0;             // of allocated bytes, in this window
  Bytes earlier_peak_ = 0;     // in the window before
  Bytes sized_for_ = 0;        // the peak that made the cache as large as it is
  Bytes threshold_ = 0;
  ReleasePolicy policy_ = ReleasePolicy::kStrict;
  bool owed_ = false;
  bool just_released_ = false;
  Nanos window_ = kShortestWindow;
  Nanos window_start_{};
  Nanos released_at_{};
  Bytes until_half_undone_ = 0;  // how much growth would take back half of the last release
};

}  // namespace tally
