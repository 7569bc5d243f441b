// Counts a job's iterations, and follows what each holder has at their ends.
// Lock: its own, which comes before a device's.
#pragma once

#include <tuple>

#include "accounting/growth.h"
#include "allocator/devices.h"

namespace tally {

class Steps {
 public:
  std::uint64_t count() const { return count_; }

  /// The job has ended an iteration.
  void mark(const Devices& devices) {
    const MutexLock lock(mutex_);
    const std::uint64_t step = ++count_;
    const bool sampled = watch_.wants(step);
    if (sampled) watch_.begin_sample(step);
    for (const auto& cache : devices.all()) {
      cache->with_journal([step](Journal& it) { it.note_step(step); });
      for (const Holder& it : sampled ? cache->views.holders() : std::vector<Holder>()) {
        watch_.add({cache->device(), it.tag, it.site}, it.requested, it.blocks);
      }
    }
  }

  /// The holders that have more at each step, the fastest first. See GrowthWatch::findings().
  std::vector<Growing> growth() {
    const MutexLock lock(mutex_);
    std::vector<Growing> all;
    for (const auto& [key, latest, trend] : watch_.findings()) {
      const auto [device, tag, site] = key;
      all.push_back({device, {tag, site, latest.bytes, latest.blocks}, trend.per_step});
    }
    return all;
  }

 private:
  std::atomic<std::uint64_t> count_ = 0;
  Mutex mutex_;
  GrowthWatch<std::tuple<Device, Tag, Site>> watch_ TALLY_GUARDED_BY(mutex_);
};

}  // namespace tally
