#include "accounting/release_trigger.h"

#include <utility>

namespace tally {

void ReleaseTrigger::configure(Bytes threshold, ReleasePolicy policy) {
  if (threshold == threshold_ && policy == policy_) return;
  threshold_ = threshold;
  policy_ = policy;
  owed_ = false;
  arm(0);
}

void ReleaseTrigger::note_growth(Bytes size, Nanos now) {
  // Growth after a release shows what the smaller job needs, which ends the trimming.
  if (std::exchange(just_released_, false)) bought_for_ = recent_peak();
  if (until_bought_back_ == 0) return;
  until_bought_back_ = excess(until_bought_back_, size);
  if (until_bought_back_ > 0) return;
  const bool soon = now - released_at_ < kSoonInWindows * window_;
  window_ = std::clamp(soon ? window_ * 2 : window_ / 2, kShortestWindow, kLongestWindow);
}

std::optional<Bytes> ReleaseTrigger::decide(const Tally& tally, Nanos now) {
  if (policy_ == ReleasePolicy::kStrict) return 0;
  bought_for_ = std::max(bought_for_, recent_peak());
  if (now - window_start_ >= window_) {
    earlier_peak_ = peak_;
    peak_ = tally.allocated;
    window_start_ = now;
  }
  // Comparing peak with peak, rather than with reserved bytes, leaves a steady job alone however
  // much fragmentation or how many streams its cache has to cover.
  const Bytes need = recent_peak();
  if (need > bought_for_ - bought_for_ / 8) return {};
  return need + need / 32;
}

void ReleaseTrigger::skip(Tally& tally) {
  if (!crossed(tally)) return;
  ++tally.releases_skipped;
  owed_ = true;
  arm(tally.freed_since_release);
}

void ReleaseTrigger::count_release(Tally& tally, Bytes size, Nanos now) {
  ++tally.releases;
  tally.freed_since_release = 0;
  arm(0);
  // An adaptive release keeps a peak that may yet age, so there may be more to give back.
  owed_ = policy_ == ReleasePolicy::kAdaptive && threshold_ > 0;
  just_released_ = true;
  released_at_ = now;
  until_bought_back_ = size / 2;
}

void ReleaseTrigger::arm(Bytes from) {
  next_crossing_ = threshold_ == 0 ? kUnlimited : from + std::min(threshold_, kUnlimited - from);
}

}  // namespace tally
