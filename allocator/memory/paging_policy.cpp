#include "allocator/memory/paging_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace tally {
namespace {

/// What has happened so often in a row is a pattern.
constexpr std::uint64_t kRepeats = 3;

double real(Bytes size) {
  return static_cast<double>(size);
}

/// By what a debt multiplies the size of pages.
double haste(std::chrono::duration<double, std::milli> debt, double patience_ms) {
  return std::pow(1 + debt.count() / patience_ms, 2);
}

}  // namespace

Zone PagingPolicy::note_miss(const Tally& tally, Bytes size, Nanos now) {
  const Seconds earned = (now - std::exchange(last_miss_, now)) * constants.time_share;
  for (Seconds* const debt : {&creation_debt_, &refill_debt_, &forced_debt_}) {
    *debt = std::max(*debt - earned, Seconds{});
  }
  move_debt_ = move_price_ > Seconds{} ? std::max(move_debt_ - earned / move_price_, 0.0) : 0;
  const Bytes rise = excess(tally.on_device() + size, peak_);
  small_spared_ = excess(small_spared_, rise);
  peak_ += rise;
  // A request that is larger than all the rest may be a trial of what is left, as cudnn.benchmark
  // makes. It must not slow the rest of the job down.
  raise_to(highest_peak_, tally.on_device() + (size > tally.on_device() ? 0 : size));
  is_near_miss_ = false;
  return choose_zone(tally, size, rise);
}

bool PagingPolicy::is_pile(Bytes size) const {
  return real(size) >= constants.pages_in_heap * constants.page_mib * kMiB;
}

// Blocks that pile up lie side by side. When the large ones leave, each smaller neighbour that
// stays would keep their pages in use, so those go to addresses of their own.
Zone PagingPolicy::choose_zone(const Tally& tally, Bytes size, Bytes rise) {
  const Bytes allocated =
      excess(tally.allocated_ever, std::exchange(allocated_ever_, tally.allocated_ever));
  const Bytes freed = excess(tally.freed_ever, std::exchange(freed_ever_, tally.freed_ever));
  loaded_ = freed > allocated / 8 ? 0 : loaded_ + allocated;

  if (band_of(size) == kSmallBand) return Zone::kSmall;
  if (size >= kLeastLarge) {
    // A large block beside a larger one is a temporary, or one of many weights, unless the two
    // sizes take turns while nothing is being freed.
    const bool smaller = size <= std::exchange(last_large_, size) / 4 * 3;
    turns_ = smaller != std::exchange(last_was_smaller_, smaller) ? turns_ + 1 : 0;
    // A temporary hardly raises the peak, and so makes no room for neighbours.
    room_for_neighbours_ = std::min(size, rise) / 2;
    return smaller && turns_ > kRepeats && is_pile(loaded_) ? Zone::kMedium : Zone::kLarge;
  }
  // A long run of smaller blocks is a heap of its own kind, and not the neighbours of a large one.
  const bool neighbour = size <= room_for_neighbours_;
  room_for_neighbours_ = excess(room_for_neighbours_, size);
  return neighbour && is_pile(peak_) ? Zone::kMedium : Zone::kLarge;
}

void PagingPolicy::note_creation(Nanos took, Bytes held) {
  creation_debt_ += took;
  if (held <= most_held_) refill_debt_ += took;
  raise_to(most_held_, held);
}

void PagingPolicy::note_moves(Nanos each, std::size_t pages, bool forced) {
  move_price_ = each;
  if (forced) forced_debt_ += each * pages;
  if (!forced) move_debt_ += static_cast<double>(pages);
}

void PagingPolicy::note_release(Bytes going, Bytes staying) {
  peak_ = 0;
  leaves_gaps_ = real(staying) > real(going) * constants.refill_gaps;
}

Bytes PagingPolicy::least_page(Bytes size, Bytes held) const {
  const bool refills = size < kLeastLarge && held < most_held_ && refill_debt_ > Seconds{};
  return refills ? static_cast<Bytes>(2 * constants.page_mib * kMiB) : 0;
}

bool PagingPolicy::ends_small(Bytes size) const {
  return size >= kLeastLarge && real(size) < constants.least_apart_mib * kMiB && is_pile(loaded_);
}

Bytes PagingPolicy::page_size(Bytes heap, Bytes ceiling, bool shared) const {
  const double room = real(excess(ceiling, highest_peak_));
  const double least_room = real(ceiling) / constants.refills_in_room;
  const double wanted =
      constants.page_mib * kMiB * (shared ? 1 : haste(creation_debt_, constants.patience_ms));
  const double size = std::min({wanted, real(heap) / constants.pages_in_heap,
                                std::max(room, least_room) / constants.pages_in_room});
  const double refill = std::min(size * haste(refill_debt_, constants.refill_patience_ms),
                                 room / constants.refills_in_room);
  return std::bit_floor(static_cast<Bytes>(leaves_gaps_ ? size : std::max(size, refill)));
}

bool PagingPolicy::spare_moves(Bytes size, Bytes held) {
  // Each move strands part of a page. A job that grows by small blocks soon uses the new ones
  // anyway.
  if (const Bytes with_these = small_spared_ + std::max(size, 2 * kMiB);
      size < kLeastLarge && !is_near_miss_ &&
      real(with_these) <= constants.least_margin * real(peak_)) {
    small_spared_ = with_these;
    return true;
  }
  const double allowance =
      constants.moves_of_any_job + constants.moves_per_gib * real(peak_) / kGiB;
  const double margin =
      constants.margin_at_allowance * std::pow(move_debt_ / allowance, 2) * real(peak_);
  // What a higher peak has put to use no longer counts.
  spared_ = std::min(spared_, excess(held, peak_));
  const bool spares =
      real(excess(held + size, peak_)) <= constants.least_margin * real(peak_) + margin ||
      real(spared_ + size) < margin;
  if (spares) spared_ += size;
  return spares;
}

Bytes PagingPolicy::nearly(Bytes size) const {
  return size - static_cast<Bytes>(real(size) * constants.near_miss);
}

PagingPolicy::Help PagingPolicy::note_near_miss(Bytes size, Bytes missing, Bytes held,
                                                Bytes capacity) {
  is_near_miss_ = true;
  if (real(size) < constants.least_apart_mib * kMiB) {
    return {real(held) <=
            real(peak_) * (1 + constants.least_margin) + constants.spares * real(size)};
  }
  if (missing < size / 2) return {};
  const Bytes last = std::exchange(last_near_miss_, size);
  near_misses_ = size >= nearly(last) && last >= nearly(size) ? near_misses_ + 1 : 0;
  if (near_misses_ < kRepeats) return {};
  // There are addresses for twice the device, and dozens of such blocks may want theirs.
  return {.headroom = std::max(
              size, std::min(static_cast<Bytes>(constants.headroom * real(size)), capacity / 32))};
}

}  // namespace tally
