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
  /// the driver failed, or the gate refused. Unless the caller has `named` the stream, another
  /// thread may have just begun to capture it, and that too gives false.
  bool record(StreamState& stream, Epoch first, Epoch last, bool named);
  /// Records an event for a free in `epoch` on a stream that has just been resolved or refreshed,
  /// or notes that it owes one. On a fenced stream the event counts for the whole epoch, so that
  /// must be closed before the next free.
  void record_free(StreamState& stream, Epoch epoch, bool named);
  /// In place of that, for a stream whose handle must not be used.
  static void owe(StreamState& stream, Epoch epoch);
  /// Whether it has so many unfinished events that only a fence that is urgent should add one.
  static bool has_plenty(const StreamState& stream);

  /// Whether polling needs a pass. Some releases of HIP break a capture when any of its stream's
  /// earlier events is queried, or any event at all by another thread.
  bool polls_break_captures() const { return backend_.type() == DeviceType::kHip; }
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
  // Those that a capture may have taken in. They are never looked at or recorded again.
  std::vector<std::pair<int, Event>> spoiled_;
};

}  // namespace tally
