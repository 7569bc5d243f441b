// Knows whether a graph capture may be under way on one device. During one, a wait for the device
// or an event on the capturing stream would break it.
//
// A capture becomes known when the program announces it, or when a call meets a capturing stream.
// Lock: the device lock.
#pragma once

#include <thread>
#include <vector>

#include "allocator/streams/stream_table.h"

namespace tally {

class Captures {
 public:
  Captures(Backend& backend, StreamTable& streams) : backend_(backend), streams_(streams) {}

  /// Before a capture on `stream` begins.
  void announce(StreamState& stream) { streams_.count_announcement(stream, 1); }
  /// After it has ended. Throws if none was announced.
  void withdraw(StreamState& stream);

  /// Like announce(), for a caller that does not report a capture that has failed. It ends by
  /// itself once the stream shows whether the capture began, or after a timeout. Pass the default
  /// stream if the stream is not known.
  void expect(StreamState& stream);
  /// The captures that this thread expected are over.
  void end_expectations();

  /// Whether a capture is announced, or one that was seen is not known to have ended.
  bool any_known() { return streams_.may_be_capturing() && review(); }
  /// The same, after asking the driver about every fenced stream.
  bool any_found();
  /// Whether it is safe to wait for the whole device, or to record an event for it.
  bool allow_device_wide_call();

  /// Assumes that the captures of the streams that cannot be asked have ended.
  void assume_unreachable_ended();

 private:
  struct Expectation {
    StreamState* stream = nullptr;
    std::thread::id thread;
    Nanos since{};
  };

  void drop_announcement(StreamState& stream);
  void clear_joined_streams();
  bool is_over(const Expectation& expectation);
  /// Drops what is out of date, and says whether any sign of a capture is left.
  bool review();

  Backend& backend_;
  StreamTable& streams_;
  std::vector<Expectation> expectations_;
};

}  // namespace tally
