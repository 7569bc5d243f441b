// Finds the holders of memory that have more at each step of a job, from samples taken at the ends
// of steps. It keeps few samples, and takes them ever more rarely, so a long job costs it no more.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "base/bytes.h"

namespace tally {

/// What one holder had at the end of one step.
struct Level {
  std::uint64_t step = 0;
  Bytes bytes = 0;
  std::uint64_t blocks = 0;
};

struct Trend {
  Bytes per_step = 0;   ///< 0 unless the holder is growing.
  int block_rises = 0;  ///< How often it had more blocks than at the sample before.
};

/// `levels` are in order of their steps.
Trend trend_of(std::span<const Level> levels);

/// `Key` stands for a holder. Lock: the caller's.
template <typename Key>
class GrowthWatch {
 public:
  struct Finding {
    Key key;
    Level latest;
    Trend trend;
  };

  /// Steps count from 1. The first two make what a job keeps for good, such as optimizer state.
  bool wants(std::uint64_t step) const {
    return samples_.empty() ? step >= 2 : step > last_step() + last_step() / kRarity;
  }

  void begin_sample(std::uint64_t step) {
    samples_.push_back({step});
    if (samples_.size() > kMostSamples) samples_.pop_front();
  }
  void add(const Key& key, Bytes bytes, std::uint64_t blocks) {
    Level& level = samples_.back().levels[key];
    level = {last_step(), level.bytes + bytes, level.blocks + blocks};
  }

  /// The holders that are growing, the fastest first, and then those whose blocks come and go.
  std::vector<Finding> findings() const {
    std::map<Key, std::vector<Level>> series;
    for (const Sample& sample : samples_) {
      for (const auto& entry : sample.levels) series[entry.first];
    }
    std::vector<Finding> found;
    for (auto& [key, levels] : series) {
      for (const Sample& it : samples_) {
        const auto level = it.levels.find(key);
        levels.push_back(level != it.levels.end() ? level->second : Level{it.step});
      }
      const Trend trend = trend_of(levels);
      if (trend.per_step > 0 || trend.block_rises > 1) found.push_back({key, levels.back(), trend});
    }
    std::sort(found.begin(), found.end(), [](const Finding& a, const Finding& b) {
      return a.trend.per_step > b.trend.per_step;
    });
    return found;
  }

 private:
  // With these, the samples of a long job cover the last two thirds of it.
  static constexpr std::uint64_t kRarity = 32;
  static constexpr std::size_t kMostSamples = 36;

  struct Sample {
    std::uint64_t step = 0;
    std::map<Key, Level> levels;
  };

  std::uint64_t last_step() const { return samples_.back().step; }

  std::deque<Sample> samples_;
};

}  // namespace tally
