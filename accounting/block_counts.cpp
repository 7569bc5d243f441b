#include "accounting/block_counts.h"

#include <algorithm>

namespace tally {

void BlockCounts::began_pending(std::size_t band, std::uint64_t size, std::uint64_t requested) {
  Counts& pending = bands_[band].pending;
  pending = {pending[0] + 1, pending[1] + size, pending[2] + requested};
  ++pending_blocks_;
}

void BlockCounts::ended_pending(std::size_t band, std::uint64_t size, std::uint64_t requested) {
  remove(bands_[band].pending, size, requested);
  --pending_blocks_;
}

void BlockCounts::raise_peaks() noexcept {
  for (std::size_t unit = 0; unit < Counts().size(); ++unit) {
    const auto raise = [unit](Peaks& peaks, std::uint64_t live, std::uint64_t pending) {
      peaks.live[unit] = std::max(peaks.live[unit], live);
      peaks.active[unit] = std::max(peaks.active[unit], live + pending);
    };
    auto& [small, large] = bands_;
    raise(small.peaks, small.live[unit], small.pending[unit]);
    raise(large.peaks, large.live[unit], large.pending[unit]);
    raise(peaks_, small.live[unit] + large.live[unit], small.pending[unit] + large.pending[unit]);
  }
}

void BlockCounts::reset_peaks() {
  peaks_ = bands_[0].peaks = bands_[1].peaks = {};
  raise_peaks();
}

void BlockCounts::reset_totals() {
  for (Band& band : bands_) {
    band.added = {};
    band.at_reset = {band.live, band.live};
    for (std::size_t unit = 0; unit < band.pending.size(); ++unit) {
      band.at_reset.active[unit] += band.pending[unit];
    }
  }
}

}  // namespace tally
