// Follows what each holder has on one device, for as long as leaks are looked for.
//
// Most holders empty at each iteration. One that has done so is *quiet* until it has more than ever
// before, and meanwhile costs only two counts.
// Lock: the device lock.
#pragma once

#include <ctime>
#include <map>
#include <memory>
#include <vector>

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
    table_.clear();
    holders_ = 0;
    for (const auto& [base, extent] : heap.extents) {
      for (const Range* it = extent.first; on && it != nullptr; it = it->after) {
        if (it->state != RangeState::kLive) continue;
        Entry& entry = entry_for(*it);
        entry.most_bytes = entry.bytes += it->requested;
        entry.most_blocks = ++entry.blocks;
      }
    }
  }

  [[gnu::noinline]] void add(const Range& block) noexcept {
    ++work_;
    attempt([&] {
      Entry& it = entry_for(block);
      it.bytes += block.requested;
      ++it.blocks;
      if (!it.is_quiet || it.bytes > it.most_bytes || it.blocks > it.most_blocks)
        add_stair(it, block.requested);
    });
  }

  [[gnu::noinline]] void remove(const Range& block) noexcept {
    ++work_;
    if (table_.empty()) return;
    Entry& it = slot_of(block.tag, block.site);
    if (it.blocks == 0) return;
    it.bytes = excess(it.bytes, block.requested);
    if (!it.is_quiet) it.stairs->remove(block.requested);
    if (--it.blocks == 0) it.is_quiet = true;
  }

  /// By tag and shown() site.
  std::map<std::pair<Tag, Site>, Climb> climbs() const {
    std::map<Key, Climb> sums;
    for (const Entry& entry : table_) {
      if (entry.is_quiet) continue;
      const Site site = entry.site;
      // A line that serves every layer of a model gains that often in one pass.
      const std::uint64_t least_turns = site != nullptr && site->summed != nullptr ? 6 : 10;
      if (const std::optional<Climb> it =
              entry.stairs->climb({work_, coarse_time()}, least_turns)) {
        Climb& sum = sums[{entry.tag, shown(site)}];
        sum = {sum.gained + it->gained, sum.per_second + it->per_second,
               sum.repeats || it->repeats};
      }
    }
    return sums;
  }

 private:
  using Key = std::pair<Tag, Site>;
  /// One cache line.
  struct alignas(64) Entry {
    Tag tag = nullptr;
    Site site = nullptr;
    Bytes bytes = 0;
    std::uint64_t blocks = 0;
    Bytes most_bytes = 0;
    std::uint64_t most_blocks = 0;
    std::unique_ptr<Staircase> stairs;  ///< Null in an empty slot.
    bool is_quiet = true;
  };

  /// The holder's, or the empty one where it would go.
  Entry& slot_of(Tag tag, Site site) {
    const auto key =
        reinterpret_cast<std::uintptr_t>(tag) * 31 + reinterpret_cast<std::uintptr_t>(site);
    for (std::size_t at = key * 0x9E3779B97F4A7C15 >> 32;; ++at) {
      Entry& it = table_[at & (table_.size() - 1)];
      if (it.stairs == nullptr || (it.tag == tag && it.site == site)) return it;
    }
  }

  Entry& entry_for(const Range& block) {
    if (2 * holders_ >= table_.size()) {
      for (Entry& it : std::exchange(
               table_, std::vector<Entry>(std::max<std::size_t>(2 * table_.size(), 64)))) {
        if (it.stairs != nullptr) slot_of(it.tag, it.site) = std::move(it);
      }
    }
    Entry& it = slot_of(block.tag, block.site);
    if (it.stairs != nullptr) return it;
    it = {.tag = block.tag, .site = block.site, .stairs = std::make_unique<Staircase>()};
    ++holders_;
    return it;
  }

  [[gnu::noinline]] void add_stair(Entry& it, Bytes size) const {
    raise_to(it.most_bytes, it.bytes);
    raise_to(it.most_blocks, it.blocks);
    const bool wakes = std::exchange(it.is_quiet, false);
    it.stairs->add(wakes ? it.bytes : size, {work_, coarse_time()}, wakes ? it.blocks : 1);
  }

  /// To a few milliseconds, and several times quicker than the exact time.
  static Nanos coarse_time() {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return std::chrono::seconds(now.tv_sec) + Nanos(now.tv_nsec);
  }

  bool on_ = false;
  std::uint64_t work_ = 0;
  std::vector<Entry> table_;  // open addressing, at most half full
  std::size_t holders_ = 0;
};

}  // namespace tally
