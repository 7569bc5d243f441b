// One cache's side of the gate (backends/gate.h): it announces the captures that the cache is told
// of, and keeps the streams' states in step with what the gate knows. The cache of pinned memory
// minds the captures of every GPU.
// Lock: the device lock, which announce() unlocks.
#pragma once

#include <optional>
#include <vector>

#include "accounting/memory_event.h"
#include "allocator/streams/stream_table.h"

namespace tally {

class Captures {
 public:
  using Look = Gate::Look;

  Captures(DeviceDriver& driver, StreamTable& streams) : driver_(driver), streams_(streams) {}
  Captures(const Captures&) = delete;
  Captures& operator=(const Captures&) = delete;
  ~Captures();

  /// Before a capture on `stream` begins. Waits for the calls that could break it. A capture with a
  /// `name` may fail without a word, and the default stream stands for one that is not known.
  void announce(StreamState& stream, const GraphLife& life,
                std::optional<PoolName> name) TALLY_DEVICE_LOCK_ONLY;
  /// After a capture without a name has ended. Throws if none was announced.
  void withdraw(StreamState& stream);
  /// The same for this thread's capture of that name, if there is one.
  void withdraw(PoolName name);

  bool under_way(Look look = Look::kKnown);
  /// The same, after asking every stream that can be asked.
  bool any_found() { return under_way(Look::kEverywhere); }

  std::optional<WaitPass> to_wait();
  std::optional<DevicePass> to_stop();

 private:
  struct Announced {
    Gate::Ticket ticket{};
    StreamState* stream = nullptr;
    std::optional<PoolName> name;
    std::thread::id thread;
  };

  void follow_gate();

  DeviceDriver& driver_;
  StreamTable& streams_;
  std::vector<Announced> announced_;
};

}  // namespace tally
