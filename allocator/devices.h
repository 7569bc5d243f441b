// An allocator's open devices, and the observers that all of them have. A device is never closed.
// Lock: its own, for adding either. Finding a device takes none.
#pragma once

#include <array>
#include <span>

#include "allocator/device/device_cache.h"

namespace tally {

class Devices {
 public:
  DeviceCache* find(Device device) const {
    const auto index = static_cast<std::size_t>(device.index);
    if (index >= kMostDevices) return nullptr;
    return by_device_[static_cast<std::size_t>(device.type)][index].load(std::memory_order_acquire);
  }
  std::span<const std::unique_ptr<DeviceCache>> all() const { return {caches_.data(), count_}; }

  DeviceCache& add(std::unique_ptr<DeviceCache> cache) {
    const MutexLock lock(mutex_);
    for (Observer* const it : observers_) attach(*cache, *it);
    const auto [type, index] = cache->device();
    DeviceCache& added = *(caches_[count_] = std::move(cache));
    ++count_;
    by_device_[static_cast<std::size_t>(type)][static_cast<std::size_t>(index)] = &added;
    return added;
  }

  /// It gets the events of all devices from now on, and none once it has been removed.
  void add_observer(Observer& observer) {
    const MutexLock lock(mutex_);
    if (std::ranges::count(observers_, &observer) > 0) return;
    absl::Cleanup undo = [&]() TALLY_REQUIRES(mutex_) { detach(observer); };
    observers_.push_back(&observer);
    for (const auto& it : all()) attach(*it, observer);
    std::move(undo).Cancel();
  }
  void remove_observer(Observer& observer) {
    const MutexLock lock(mutex_);
    detach(observer);
  }

 private:
  static void attach(DeviceCache& cache, Observer& observer) {
    cache.with_journal([&](Journal& it) { it.add_observer(observer); });
  }
  void detach(Observer& observer) TALLY_REQUIRES(mutex_) {
    std::erase(observers_, &observer);
    for (const auto& cache : all())
      cache->with_journal([&](Journal& it) { it.remove_observer(observer); });
  }

  std::array<std::array<std::atomic<DeviceCache*>, kMostDevices>, kDeviceTypes> by_device_{};
  std::array<std::unique_ptr<DeviceCache>, std::size_t{kDeviceTypes} * kMostDevices> caches_;
  std::atomic<std::size_t> count_ = 0;
  Mutex mutex_;
  std::vector<Observer*> observers_ TALLY_GUARDED_BY(mutex_);
};

}  // namespace tally
