// Follows what each holder has on one device, for as long as leaks are looked for.
// Lock: the device lock.
#pragma once

#include <ctime>
#include <map>
#include <unordered_map>

#include "accounting/staircase.h"
#include "allocator/heap/heap.h"
#include "allocator/heap/views.h"
#include "base/attempt.h"

namespace tally {

class LeakWatch {
 public:
  bool is_on() const { return on_; }
  /// The blocks that are live count as having come at once.
  void set_on(bool on, const Heap& heap) {
    if (std::exchange(on_, on) == on) return;
    holders_.clear();
    std::map<Key, Bytes> live;
    for (const auto& [base, extent] : heap.extents) {
      for (const Range* it = extent.first; on && it != nullptr; it = it->after) {
        if (it->state == RangeState::kLive) live[{it->tag, it->site}] += it->requested;
      }
    }
    for (const auto& [key, bytes] : live) holders_[key].add(bytes, {work_, coarse_time()});
  }

  [[gnu::noinline]] void add(const Range& block) noexcept {
    attempt(
        [&] { holders_[{block.tag, block.site}].add(block.requested, {++work_, coarse_time()}); });
  }
  [[gnu::noinline]] void remove(const Range& block) noexcept {
    ++work_;
    if (const auto it = holders_.find({block.tag, block.site}); it != holders_.end())
      it->second.remove(block.requested);
  }

  /// By tag and shown() site.
  std::map<std::pair<Tag, Site>, Climb> climbs() const {
    std::map<Key, Climb> sums;
    for (const auto& [key, stairs] : holders_) {
      const auto [tag, site] = key;
      // A line that serves every layer of a model gains that often in one pass.
      const std::uint64_t least_turns = site != nullptr && site->summed != nullptr ? 6 : 10;
      if (const std::optional<Climb> it = stairs.climb({work_, coarse_time()}, least_turns)) {
        Climb& sum = sums[{tag, shown(site)}];
        sum = {sum.gained + it->gained, sum.per_second + it->per_second,
               sum.repeats || it->repeats};
      }
    }
    return sums;
  }

 private:
  using Key = std::pair<Tag, Site>;
  struct Hash {
    std::size_t operator()(const Key& it) const noexcept {
      return reinterpret_cast<std::uintptr_t>(it.first) * 31 +
             reinterpret_cast<std::uintptr_t>(it.second);
    }
  };

  /// To a few milliseconds, and several times quicker than the exact time.
  static Nanos coarse_time() {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return std::chrono::seconds(now.tv_sec) + Nanos(now.tv_nsec);
  }

  bool on_ = false;
  std::uint64_t work_ = 0;
  std::unordered_map<Key, Staircase, Hash> holders_;
};

}  // namespace tally
