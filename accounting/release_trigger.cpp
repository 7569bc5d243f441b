#include "accounting/release_trigger.h"

#include <utility>

namespace tally {

void ReleaseTrigger::configure(Bytes threshold, ReleasePolicy policy) {
  if (threshold == threshold_ && policy == policy_) return;
  threshold_ = threshold;
  policy_ = policy;
  owed_ = false;
  count_from(0);
}

void ReleaseTrigger::note_growth(Bytes size, Nanos now) {
  // Growth after a release shows what the smaller job needs, so its peak is the new yardstick.
  if (std::exchange(just_released_, false)) sized_for_ = recent_peak();
  if (until_half_undone_ == 0) return;
  until_half_undone_ = excess(until_half_undone_, size);
  if (until_half_undone_ > 0) return;
  const bool soon = now - released_at_ < kSoonInWindows * window_;
  window_ = std::clamp(soon ? window_ * 2 : window_ / 2, kShortestWindow, kLongestWindow);
}

std::optional<Bytes> ReleaseTrigger::decide(const Tally& tally, Nanos now) {
  if (policy_ == ReleasePolicy::kStrict) return 0;
  sized_for_ = std::max(sized_for_, recent_peak());
  if (now - window_start_ >= window_) {
    earlier_peak_ = peak_;
    peak_ = tally.allocated;
    window_start_ = now;
  }
  // Comparing peak with peak, rather than with reserved bytes, leaves a steady job alone however
  // much fragmentation or how many streams its cache has to cover.
  const Bytes need = recent_peak();
  if (need > sized_for_ - sized_for_ / 8) return {};
  return need + need / 32;
}

void ReleaseTrigger::note_skip(const Tally& tally) {
  owed_ = true;
  count_from(tally.freed_since_release);
}

void ReleaseTrigger::note_release(Bytes size, Nanos now) {
  count_from(0);
  // An adaptive release keeps enough for the recent peak, which may fall further.
  owed_ = policy_ == ReleasePolicy::kAdaptive && threshold_ > 0;
  just_released_ = true;
  released_at_ = now;
  until_half_undone_ = size / 2;
}

void ReleaseTrigger::count_from(Bytes freed) {
  due_at_ = threshold_ == 0 ? kUnlimited : freed + std::min(threshold_, kUnlimited - freed);
}

}  // namespace tally
