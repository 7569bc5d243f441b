#include "accounting/staircase.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace tally {
namespace {

constexpr std::size_t kMostStairs = 32;

}  // namespace

void Staircase::add(Bytes size, Moment now, std::uint64_t blocks) {
  bytes_ += size;
  blocks_ += blocks;
  const bool after_other_work = now.work > std::exchange(last_add_, now.work) + 1;
  if (stairs_.size() == kMostStairs) thin(now.work);
  const Stair& top = stairs_.back();
  stairs_.push_back(
      {now, bytes_, blocks_, top.rises + 1, top.turns + (after_other_work ? 1 : 0), ++adds_});
  raise_to(highest_.bytes, bytes_);
  raise_to(highest_.rises, stairs_.back().rises);
}

// Drops the stair whose neighbours are closest for their age, so recent history keeps its detail.
void Staircase::thin(std::uint64_t now) {
  const auto loss = [&](std::size_t at) {
    const std::uint64_t from = stairs_[at - 1].since.work;
    return static_cast<float>(stairs_[at + 1].since.work - from) /
           static_cast<float>(now - from + 1);
  };
  std::size_t least = 2;
  float its_loss = loss(least);
  for (std::size_t at = 3; at + 1 < stairs_.size(); ++at) {
    if (const float it = loss(at); it < its_loss) {
      its_loss = it;
      least = at;
    }
  }
  stairs_.erase(stairs_.begin() + static_cast<std::ptrdiff_t>(least));
}

void Staircase::remove(Bytes size) noexcept {
  bytes_ = excess(bytes_, size);
  blocks_ = excess(blocks_, 1);
  while (stairs_.size() > 1 && stairs_[stairs_.size() - 2].bytes >= bytes_) stairs_.pop_back();
  Stair& top = stairs_.back();
  top.bytes = std::min(top.bytes, bytes_);
  top.blocks = std::min(top.blocks, blocks_);
  raise_to(deepest_fall_.bytes, highest_.bytes - bytes_);
  raise_to(deepest_fall_.rises, excess(highest_.rises, top.rises));
}

bool Staircase::is_steady(std::size_t first, std::uint64_t now) const {
  const Stair& ground = stairs_[first - 1];
  const Stair& top = stairs_.back();
  const std::uint64_t start = stairs_[first].since.work;
  const std::uint64_t span = now - start;
  const std::uint64_t usual_gap = span / std::max<std::uint64_t>(top.turns - ground.turns, 8);
  if (now - top.since.work > std::max(span / 8, usual_gap)) return false;

  const auto late = std::ranges::upper_bound(stairs_, start + span / 2, {},
                                             [](const Stair& it) { return it.since.work; });
  const Bytes gained = top.bytes - ground.bytes;
  const Bytes early = excess(std::prev(late)->bytes, ground.bytes);
  return early >= gained / 5 && early <= gained - gained / 4;
}

std::optional<Climb> Staircase::climb(Moment now, std::uint64_t least_turns) const {
  const Stair& top = stairs_.back();
  for (std::size_t first = 1; first < stairs_.size(); ++first) {
    const Stair& ground = stairs_[first - 1];
    const Stair& start = stairs_[first];
    const std::uint64_t rises = top.rises - ground.rises;
    const Bytes gained = top.bytes - ground.bytes;
    const bool repeats = top.turns - ground.turns >= least_turns;
    // Blocks of random sizes that replace one another also make a few stairs. One that grows by
    // being copied makes a stair nearly each time.
    const bool more_blocks = excess(top.blocks, ground.blocks) >= least_turns;
    const bool larger_blocks =
        rises >= 2 * least_turns && 2 * rises >= adds_ - start.adds && 4 * gained >= top.bytes;
    const bool unheard_of = rises >= 2 * deepest_fall_.rises || gained >= 2 * deepest_fall_.bytes;
    if ((!repeats && rises < 2 * least_turns) || (!more_blocks && !larger_blocks) || !unheard_of ||
        !is_steady(first, now.work)) {
      continue;
    }
    const std::chrono::duration<double> time =
        std::max<Nanos>(top.since.time - start.since.time, std::chrono::milliseconds(1));
    const double rate = static_cast<double>(top.bytes - start.bytes) / time.count();
    return Climb{gained, static_cast<Bytes>(std::clamp(rate, 1.0, 0x1p62)), repeats};
  }
  return {};
}

}  // namespace tally
