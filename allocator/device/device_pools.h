// One device's private pools, for the program. Thread-safe.
#pragma once

#include "allocator/reclaim/reclaimer.h"

namespace tally {

class DevicePools {
 public:
  DevicePools(Memory& memory, Reclaimer& reclaimer) : memory_(memory), reclaimer_(reclaimer) {}

  PoolId create(std::shared_ptr<SegmentSource> source = nullptr, PoolName name = {}) {
    const DeviceLock lock(memory_.driver.mutex);
    return memory_.pools.create(std::move(source), name).id;
  }

  void set_option(PoolId id, PoolOption option, bool on) {
    const DeviceLock lock(memory_.driver.mutex);
    memory_.pools.at(id).options.*option = on;
  }

  /// Its idle memory goes back, and its live blocks stay valid.
  void release(PoolId id) {
    const DeviceLock lock(memory_.driver.mutex);
    Pool& pool = memory_.pools.at(id);
    memory_.pools.release(pool);
    if (!memory_.driver.forked()) reclaimer_.start_return(pool);
  }

  /// Waits until the idle memory of the released pools of this name is back, but not in a capture.
  void return_released(PoolName name) {
    const DeviceLock lock(memory_.driver.mutex);
    if (!memory_.driver.forked()) reclaimer_.return_pools(name);
  }

 private:
  Memory& memory_;
  Reclaimer& reclaimer_;
};

}  // namespace tally
