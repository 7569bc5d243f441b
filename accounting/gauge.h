// Levels as PyTorch's statistics give them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace tally {

/// A level, with its peak and how much has come and gone.
class Gauge {
 public:
  Gauge() = default;
  /// `added` is since the totals were reset, at which the level was `at_reset`.
  Gauge(std::uint64_t current, std::uint64_t peak, std::uint64_t added, std::uint64_t at_reset)
      : current_(current), peak_(peak), added_(added + at_reset), at_reset_(at_reset) {}

  void add(std::uint64_t amount) {
    added_ += amount;
    peak_ = std::max(peak_, current_ += amount);
  }
  void remove(std::uint64_t amount) { current_ -= amount; }

  std::uint64_t current() const { return current_; }
  std::uint64_t peak() const { return peak_; }
  std::uint64_t added() const { return added_ - at_reset_; }
  std::uint64_t removed() const { return added_ - current_; }

  void reset_peak() { peak_ = current_; }
  void reset_totals() { added_ = at_reset_ = current_; }

 private:
  std::uint64_t current_ = 0;
  std::uint64_t peak_ = 0;
  std::uint64_t added_ = 0;  // counts the level at the last reset too
  std::uint64_t at_reset_ = 0;
};

/// A gauge for each band, and one for both, whose peak is not the sum of theirs.
struct Gauges {
  Gauge all;
  std::array<Gauge, 2> bands;

  void add(std::size_t band, std::uint64_t amount) {
    all.add(amount);
    bands[band].add(amount);
  }
  void remove(std::size_t band, std::uint64_t amount) {
    all.remove(amount);
    bands[band].remove(amount);
  }
};

}  // namespace tally
