// Records the driver's events on streams, polls them, and recycles them.
// Lock: the device lock. These driver calls are quick, and are made under it.
#pragma once

#include <map>
#include <vector>

#include "allocator/streams/stream_state.h"

namespace tally {

class StreamEvents {
 public:
  explicit StreamEvents(Backend& backend) : backend_(backend) {}
  StreamEvents(const StreamEvents&) = delete;
  StreamEvents& operator=(const StreamEvents&) = delete;
  ~StreamEvents();

  /// Records an event that covers the stream's work of the epochs from `first` to `last`. False if
  /// the driver failed, or the event could break a capture that may be under way on the device.
  bool record(StreamState& stream, Epoch first, Epoch last, bool beside_capture);

  /// Records an event for the whole device in place of the one that a destroyed stream owes. False
  /// if the driver has no such call. Throws if it fails.
  bool record_for_destroyed(StreamState& stream, Epoch last);

  /// Some releases of HIP break a capture in global mode when any other thread queries an event.
  bool may_poll(bool beside_capture) const {
    return !beside_capture || backend_.type() != DeviceType::kHip;
  }
  /// Drops the stream's events that have completed. Throws if the driver fails.
  void poll(StreamState& stream);

  /// For the end of the stream's state.
  void destroy_events_of(const StreamState& stream);

 private:
  /// The event stays among the spare ones until the caller has stored it, so none can be lost.
  Event peek_spare(int device);
  void destroy(int device, Event event);

  Backend& backend_;
  std::map<int, std::vector<Event>> spare_;  // by device
};

}  // namespace tally
