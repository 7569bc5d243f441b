#include "accounting/growth.h"

namespace tally {
namespace {

using Levels = std::span<const Level>;

/// A leak that has begun lately shows only in these.
constexpr std::size_t kRecentSamples = 12;

int rises_in(Levels levels) {
  int rises = 0;
  for (std::size_t i = 1; i < levels.size(); ++i) {
    rises += int{levels[i].blocks > levels[i - 1].blocks};
  }
  return rises;
}

// The sizes of a steady job's blocks may vary, but their number does not. Garbage in reference
// cycles piles up as a leak does, and now and then falls at a collection.
Bytes growth_in_blocks(Levels levels) {
  int falls = 0;
  Bytes gained = 0;
  std::uint64_t steps = 0;
  for (std::size_t i = 1; i < levels.size(); ++i) {
    if (levels[i].blocks < levels[i - 1].blocks) {
      ++falls;
    } else {
      gained += excess(levels[i].bytes, levels[i - 1].bytes);
      steps += levels[i].step - levels[i - 1].step;
    }
  }
  const int rises = rises_in(levels);
  const bool growing = rises >= 4 && rises >= 3 * falls && 2 * rises >= std::ssize(levels) &&
                       rises_in(levels.last(3)) > 0;
  return growing ? std::max<Bytes>(gained / steps, 1) : 0;
}

// For a block that is replaced by ever larger ones, and for a leak at only some steps. Sizes that
// vary at random put nine samples in such an order about once in 3,000 times.
Bytes growth_in_bytes(Levels levels) {
  const std::size_t third = levels.size() / 3;
  if (third < 3) return 0;
  const Levels late = levels.last(third);
  const Levels middle = levels.last(2 * third).first(third);
  const Levels early = levels.first(levels.size() - 2 * third);
  const auto least = [](Levels part) { return std::ranges::min(part, {}, &Level::bytes).bytes; };
  const auto most = [](Levels part) { return std::ranges::max(part, {}, &Level::bytes).bytes; };
  if (most(early) > least(middle) || most(middle) > least(late) || most(early) >= least(late) ||
      late.back().bytes <= late.front().bytes) {
    return 0;
  }
  const Bytes gained = levels.back().bytes - levels.front().bytes;
  return std::max<Bytes>(gained / (levels.back().step - levels.front().step), 1);
}

}  // namespace

Trend trend_of(Levels levels) {
  Trend trend{.block_rises = rises_in(levels)};
  for (const Levels window : {levels, levels.last(std::min(levels.size(), kRecentSamples))}) {
    if (trend.per_step == 0) trend.per_step = growth_in_blocks(window);
    if (trend.per_step == 0) trend.per_step = growth_in_bytes(window);
  }
  return trend;
}

}  // namespace tally
