// Counts a job's iterations, and follows what each holder has at their ends.
// Lock: its own, which comes before a device's.
#pragma once

#include <tuple>

#include "accounting/growth.h"
#include "allocator/devices.h"

namespace tally {

class Steps {
  using Key = std::tuple<Device, Tag, Site>;

 public:
  std::uint64_t count() const { return count_; }

  /// The job has ended an iteration.
  void mark(const Devices& devices) {
    for (const auto& cache : devices.all()) cache->views.glance();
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

  /// The holders that are growing, the largest first, and those whose blocks come and go from step
  /// to step.
  std::vector<Growing> growth(const Devices& devices) {
    std::map<Key, GrowthWatch<Key>::Finding> by_step;
    {
      const MutexLock lock(mutex_);
      for (const auto& it : watch_.findings()) by_step.emplace(it.key, it);
    }
    std::vector<Growing> all;
    for (const auto& cache : devices.all()) {
      for (Growing& it : cache->views.climbs()) {
        const auto found = it.is_outside ? by_step.end()
                                         : by_step.find({it.device, it.holder.tag, it.holder.site});
        // One that has been emptied since the last sample is not blamed.
        const bool stepped =
            found != by_step.end() && it.holder.requested >= found->second.latest.bytes / 2;
        if (stepped) it.per_step = found->second.trend.per_step;
        if (stepped || it.climb) all.push_back(it);
      }
    }
    return all;
  }

 private:
  std::atomic<std::uint64_t> count_ = 0;
  Mutex mutex_;
  GrowthWatch<Key> watch_ TALLY_GUARDED_BY(mutex_);
};

}  // namespace tally
