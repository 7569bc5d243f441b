#include "allocator/memory/move_budget.h"

#include <algorithm>
#include <utility>

namespace tally {
namespace {

using namespace std::chrono_literals;

/// Moves may take this share of a job's time.
constexpr double kMostShare = 0.005;
/// The credit grows more slowly than that, so that a job which keeps moving ends up below it.
constexpr double kCreditShare = 0.003;
/// About what moving each page once takes.
constexpr auto kCreditPerGiB = 8ms;
/// The most that a quiet spell can save up.
constexpr auto kMostSavings = 50ms;

/// A smaller overdraft is a burst, which the credit will soon make up for.
constexpr auto kLeastOverdraft = 20ms;

// As shares of the peak: the margin of every job, of one that keeps moving at a steady peak, and
// the most that one move adds to it.
constexpr double kLeastMargin = 0.005;
constexpr double kSettlingMargin = 0.014;
constexpr double kLargestStep = 0.05;

}  // namespace

MoveBudget::Seconds MoveBudget::credit_for(Bytes size) {
  return kCreditPerGiB * (static_cast<double>(size) / kGiB);
}

Bytes MoveBudget::share_of_peak(double share) const {
  return static_cast<Bytes>(share * static_cast<double>(peak_live_));
}

void MoveBudget::note_miss(Nanos now, Bytes live) {
  const Seconds elapsed = now - std::exchange(last_miss_, now);
  const Bytes growth = excess(live, peak_live_);
  peak_live_ += growth;
  since_settling_ = std::max(since_settling_ - elapsed * kMostShare, Seconds{});
  if (peak_live_ > settled_peak_ + settled_peak_ / 100) {
    settled_peak_ = peak_live_;
    since_settling_ = {};
  }
  const Seconds most = credit_for(peak_live_) + kMostSavings;
  credit_ = std::min<Seconds>(credit_ + elapsed * kCreditShare + credit_for(growth), most);
}

// In a small job the usual share is less than a few pages, which would spare no move.
Bytes MoveBudget::least_margin() const {
  constexpr Bytes kPage = 4 * kMiB;
  const Bytes few_pages = std::min(3 * kPage, round_down(share_of_peak(3 * kLeastMargin), kPage));
  return std::max(share_of_peak(kLeastMargin), few_pages);
}

bool MoveBudget::spares_moves(Bytes size, Bytes held) const {
  const Bytes room = excess(peak_live_ + least_margin() + margin_, held);
  return room > 0 && room >= size;
}

bool MoveBudget::has_room_for_spares(Bytes size, Bytes held) const {
  return held <= peak_live_ + share_of_peak(kSettlingMargin) + 4 * size;
}

void MoveBudget::note_moves(Nanos cost, Bytes moved, Bytes held) {
  // Steps that are all alike can move the same pages to and fro. A small margin ends that early,
  // long before the credit has run out.
  since_settling_ += cost;
  if (since_settling_ > credit_for(peak_live_) / 20) {
    raise_to(margin_, share_of_peak(kSettlingMargin));
  }
  const Seconds unpaid = pay(cost);
  if (unpaid <= Seconds{} || overdraft_ < kLeastOverdraft) return;
  // The margin takes in a part of what was moved. The deeper the overdraft, the larger the part.
  const double urgency = std::min(1.0, 0.7 * overdraft_ / (credit_for(peak_live_) + 10ms));
  const auto step = static_cast<double>(std::min(moved, share_of_peak(kLargestStep)));
  raise_to(margin_, excess(held, peak_live_));
  margin_ += static_cast<Bytes>(step * urgency * (unpaid / cost));
}

bool MoveBudget::note_forced_moves(Nanos cost, Bytes held) {
  margin_ = std::min(margin_, excess(held, peak_live_));
  pay(cost);
  return overdraft_ > 2s;
}

MoveBudget::Seconds MoveBudget::pay(Seconds cost) {
  const Seconds paid = std::min(cost, credit_);
  credit_ -= paid;
  overdraft_ = paid < cost ? overdraft_ + cost - paid : std::max(overdraft_ - credit_, Seconds{});
  return cost - paid;
}

}  // namespace tally
