#include "accounting/block_counts.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace tally {
namespace {

using Unit = BlockCounts::Unit;

struct Block {
  std::size_t band = 0;
  std::uint64_t size = 0;
  std::uint64_t requested = 0;
};

/// The same figures with a gauge for each.
struct PlainCounts : std::array<Gauges, 3> {
  void change(void (Gauges::*how)(std::size_t, std::uint64_t), const Block& block) {
    (at(0).*how)(block.band, 1);
    (at(1).*how)(block.band, block.size);
    (at(2).*how)(block.band, block.requested);
  }
  void reset(void (Gauge::*what)()) {
    for (Gauges& unit : *this) {
      (unit.all.*what)();
      for (Gauge& band : unit.bands) (band.*what)();
    }
  }
};

std::vector<std::uint64_t> figures_of(const Gauges& gauges) {
  std::vector<std::uint64_t> figures;
  for (const Gauge& it : {gauges.all, gauges.bands[0], gauges.bands[1]}) {
    figures.insert(figures.end(), {it.current(), it.peak(), it.added(), it.removed()});
  }
  return figures;
}

TEST(BlockCounts, GiveWhatAGaugeForEachFigureWould) {
  std::mt19937_64 random(1);
  const auto take_any = [&](std::vector<Block>& blocks) {
    std::swap(blocks[random() % blocks.size()], blocks.back());
    const Block taken = blocks.back();
    blocks.pop_back();
    return taken;
  };
  BlockCounts counts;
  PlainCounts live;
  PlainCounts active;
  std::vector<Block> live_blocks;
  std::vector<Block> pending_blocks;

  for (int step = 0; step < 20'000; ++step) {
    const std::uint64_t choice = random() % 100;
    if (choice < 36) {
      const std::uint64_t requested = 1 + random() % 4000;
      const Block block{random() % 2, (requested + 511) / 512 * 512, requested};
      counts.allocated(block.band, block.size, block.requested);
      live.change(&Gauges::add, block);
      active.change(&Gauges::add, block);
      live_blocks.push_back(block);
    } else if (choice < 76 && !live_blocks.empty()) {
      const Block block = take_any(live_blocks);
      counts.freed(block.band, block.size, block.requested);
      live.change(&Gauges::remove, block);
      if (choice % 4 == 0) {
        counts.began_pending(block.band, block.size, block.requested);
        pending_blocks.push_back(block);
      } else {
        active.change(&Gauges::remove, block);
      }
    } else if (choice < 96 && !pending_blocks.empty()) {
      const Block block = take_any(pending_blocks);
      counts.ended_pending(block.band, block.size, block.requested);
      active.change(&Gauges::remove, block);
    } else if (choice == 98) {
      counts.reset_peaks();
      live.reset(&Gauge::reset_peak);
      active.reset(&Gauge::reset_peak);
    } else if (choice == 99) {
      counts.reset_totals();
      live.reset(&Gauge::reset_totals);
      active.reset(&Gauge::reset_totals);
    }
    for (const Unit unit : {Unit::kBlocks, Unit::kBytes, Unit::kRequested}) {
      const auto index = static_cast<std::size_t>(unit);
      ASSERT_EQ(figures_of(counts.live(unit)), figures_of(live.at(index))) << "step " << step;
      ASSERT_EQ(figures_of(counts.active(unit)), figures_of(active.at(index))) << "step " << step;
    }
  }
}

}  // namespace
}  // namespace tally
