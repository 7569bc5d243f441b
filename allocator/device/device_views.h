// Describes one device's cache to those outside it, and changes nothing. Thread-safe.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "allocator/device/leak_watch.h"
#include "allocator/device/tenancy.h"
#include "allocator/heap/views.h"
#include "allocator/memory/memory.h"
#include "allocator/streams/streams.h"

namespace tally {

/// The largest first. Lock: the device lock.
std::vector<Holder> holders_of(const Heap& heap);

class DeviceViews {
 public:
  DeviceViews(Memory& memory, Streams& streams, Tenancy& tenancy, const LeakWatch& leaks)
      : memory_(memory), streams_(streams), tenancy_(tenancy), leaks_(leaks) {}

  ModeChoice mode() {
    const DeviceLock lock(memory_.driver.mutex);
    return memory_.mode;
  }
  /// How pages work, if any block of the device may be made of them.
  const Paging* paging() const { return memory_.has_pages ? &memory_.paging : nullptr; }

  /// Whether `address` is anywhere in this device's memory.
  bool covers(Address address) {
    const DeviceLock lock(memory_.driver.mutex);
    return memory_.heap.range_at(address) != nullptr;
  }
  /// In address order: all the segments, or those of one pool. `meanwhile` runs at the instant that
  /// is described, under the same rules as an Observer.
  std::vector<SegmentView> layout(std::optional<PoolId> pool = {},
                                  const std::function<void()>& meanwhile = {});
  /// The largest first.
  std::vector<Holder> holders() {
    const DeviceLock lock(memory_.driver.mutex);
    return holders_of(memory_.heap);
  }
  /// For each of these, the addresses of a few of its blocks, at equal distances in bytes.
  std::vector<std::vector<Address>> sample_blocks(std::span<const Holder> of);
  /// Every holder, with its climb if it has one, and the memory outside if that has.
  std::vector<Growing> climbs();
  /// Empty unless this is a GPU that has been used.
  DeviceShares shares();
  /// Notes how much is outside the allocator, unless that was done a moment ago.
  void glance() {
    const DeviceLock lock(memory_.driver.mutex);
    if (memory_.tally().reserved > 0 && !memory_.driver.forked()) tenancy_.glance();
  }
  /// The largest request that idle memory alone could serve.
  Bytes largest_idle();
  /// Throws std::logic_error if the structures and the ledger disagree. No miss may be under way.
  void validate();

 private:
  Memory& memory_;
  Streams& streams_;
  Tenancy& tenancy_;
  const LeakWatch& leaks_;
};

/// `block` is live. Lock: the device lock.
Placement placement_of(Device device, const Tally& tally, const Range& block);

}  // namespace tally
