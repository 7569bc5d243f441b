// A device's blocks by size band. Every cache hit writes to it, so it stores only a few counts,
// and works the other figures out when they are asked for.
// Lock: the owning Account's mutex.
#pragma once

#include <array>
#include <cstdint>

#include "accounting/gauge.h"

namespace tally {

class BlockCounts {
 public:
  enum class Unit : std::uint8_t { kBlocks, kBytes, kRequested };

  /// A block is live, then perhaps pending, then gone. It is *active* while it is either.
  void allocated(std::size_t band, std::uint64_t size, std::uint64_t requested) {
    const Counts block{1, size, requested};
    Band& own = bands_[band];
    const Band& other = bands_[1 - band];
    bool peak = pending_blocks_ > 0;
    for (std::size_t unit = 0; unit < block.size(); ++unit) {
      own.added[unit] += block[unit];
      const std::uint64_t level = own.live[unit] += block[unit];
      peak = peak || level > own.peaks.live[unit] || level + other.live[unit] > peaks_.live[unit];
    }
    if (peak) [[unlikely]] {
      raise_peaks();
    }
  }

  void freed(std::size_t band, std::uint64_t size, std::uint64_t requested) {
    remove(bands_[band].live, size, requested);
  }

  /// For a block that has been freed.
  void began_pending(std::size_t band, std::uint64_t size, std::uint64_t requested);
  void ended_pending(std::size_t band, std::uint64_t size, std::uint64_t requested);

  Gauges live(Unit unit) const { return gauges(unit, false); }
  Gauges active(Unit unit) const { return gauges(unit, true); }

  void reset_peaks();
  void reset_totals();

 private:
  using Counts = std::array<std::uint64_t, 3>;  // by Unit

  // While nothing is pending, no active level can pass its peak unless the live one does too.
  struct Peaks {
    Counts live{};
    Counts active{};
  };

  struct Band {
    Counts live{};
    Counts added{};  // since the last reset, as are the peaks
    Peaks peaks;
    Counts pending{};
    Peaks at_reset;  // the levels then
  };

  static void remove(Counts& counts, std::uint64_t size, std::uint64_t requested) {
    --counts[0];
    counts[1] -= size;
    counts[2] -= requested;
  }

  Gauges gauges(Unit which, bool active) const {
    const auto unit = static_cast<std::size_t>(which);
    const auto pick = [=](const Peaks& it) { return (active ? it.active : it.live)[unit]; };
    Gauges result;
    for (std::size_t band = 0; band < bands_.size(); ++band) {
      const Band& it = bands_[band];
      result.bands[band] = {it.live[unit] + (active ? it.pending[unit] : 0), pick(it.peaks),
                            it.added[unit], pick(it.at_reset)};
    }
    const auto& [small, large] = result.bands;
    result.all = {small.current() + large.current(), pick(peaks_), small.added() + large.added(),
                  pick(bands_[0].at_reset) + pick(bands_[1].at_reset)};
    return result;
  }

  void raise_peaks() noexcept;

  std::array<Band, 2> bands_;
  std::uint64_t pending_blocks_ = 0;
  Peaks peaks_;  // of both bands together
};

}  // namespace tally
