// The graph captures on one device that the program announces. Captures are also noticed without
// that, but only once a call meets a capturing stream. Thread-safe.
#pragma once

#include "allocator/device/releases.h"
#include "base/attempt.h"

namespace tally {

class DeviceCaptures {
 public:
  DeviceCaptures(Memory& memory, Streams& streams, Releases& releases)
      : memory_(memory), streams_(streams), releases_(releases) {}

  /// Comes before a capture begins. What is in use meanwhile is kept for the graph during its
  /// `life` (see GraphMemory). A caller that may never report the end gives the capture a `name`,
  /// and then the default stream stands for one that is not known.
  void begin(Stream handle, const GraphLife& life = {}, std::optional<PoolName> name = {},
             Lifetime lifetime = Lifetime::kUnknown) {
    const DeviceLock lock(memory_.driver.mutex);
    memory_.driver.refuse_if_forked();
    StreamState& stream = streams_.table.resolve(handle, Naming::kOwn, lifetime);
    streams_.review_graphs(memory_.heap);
    streams_.table.close_epoch();
    streams_.graphs.note_announcement(streams_.table.epoch());
    streams_.captures.announce(stream, life, name);
  }

  /// Comes after a capture without a name has ended. A release that it has deferred runs now.
  void end(Stream handle) {
    const DeviceLock lock(memory_.driver.mutex);
    StreamState& stream = streams_.table.resolve(handle, Naming::kOther);
    streams_.captures.withdraw(stream);
    attempt([this]() TALLY_REQUIRES(device_lock) { streams_.review_graphs(memory_.heap); });
    releases_.run_maintenance(stream, true);
  }

  /// The same for the capture of that name, if there is one. The release runs at the next call.
  void end(PoolName name) {
    const DeviceLock lock(memory_.driver.mutex);
    streams_.captures.withdraw(name);
    attempt([this]() TALLY_REQUIRES(device_lock) { streams_.review_graphs(memory_.heap); });
    releases_.run_at_next_call();
  }

  bool under_way() {
    const DeviceLock lock(memory_.driver.mutex);
    return !memory_.driver.forked() && streams_.captures.any_found();
  }

 private:
  Memory& memory_;
  Streams& streams_;
  Releases& releases_;
};

}  // namespace tally
