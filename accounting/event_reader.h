// Reads the events of all devices, from its construction until it is stopped, out of their rings.
// The rings are on for as long as any reader needs them.
// Not thread-safe. It takes the ledger's locks itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "accounting/ledger.h"
#include "base/nanos.h"

namespace tally {

class EventReader {
 public:
  struct Entry {
    MemoryEvent event;
    Nanos time{};  ///< Since the reader was made.
    std::int32_t thread = 0;
    std::uint32_t note = 0;  ///< See EventRing::Annotator.
  };

  struct Contents {
    std::vector<Entry> entries;  ///< The latest events, oldest first.
    std::uint64_t dropped = 0;   ///< How many came before those.
  };

  /// The events of blocks under `least_block` bytes are there only while another reader wants them.
  EventReader(Ledger& ledger, std::size_t most_events, EventRing::Annotator annotator = nullptr,
              Bytes least_block = 0);
  EventReader(const EventReader&) = delete;
  EventReader& operator=(const EventReader&) = delete;
  ~EventReader();

  /// Gives a function that stops reading one device. Call it under that device's lock, to make the
  /// last event coincide with a view of the heap.
  std::function<void()> stopper_for(Device device);
  /// Stops reading all the other devices.
  void stop();

  Contents contents() const;
  /// Gives a function that puts one device's events so far in `into`, without stopping anything.
  /// Call it under that device's lock.
  std::function<void()> copier_for(Device device, Contents& into) const;

 private:
  struct Part {
    std::vector<EventRing::Entry> entries;
    std::uint64_t count = 0;  // including the dropped events
  };
  /// Both clocks at one moment.
  struct Moment {
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
    std::uint64_t ticks = read_ticks();
  };

  Part read(Device device, const EventRing& ring) const;
  std::vector<Entry> with_times(const Part& part, Moment end) const;
  /// Adds the devices that `parts` lacks.
  void read_into(std::map<Device, Part>& parts) const;

  Ledger& ledger_;
  const Ledger::RingUse use_;
  const std::size_t most_events_;
  const Moment start_;
  const std::map<Device, std::uint64_t> counts_at_start_;
  std::map<Device, Part> stopped_devices_;
  std::optional<Moment> end_;
};

}  // namespace tally
