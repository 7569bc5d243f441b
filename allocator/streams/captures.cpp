#include "allocator/streams/captures.h"

#include <algorithm>

namespace tally {
namespace {

/// A stream that may have been destroyed cannot be asked whether its capture has ended, so after
/// this long it is assumed to have. The calls that would break such a capture do not rely on that:
/// they ask allow_device_wide_call().
constexpr Nanos kCaptureTimeout = std::chrono::seconds(5);

}  // namespace

void Captures::withdraw(StreamState& stream) {
  if (stream.announced_captures_ == 0) {
    throw Error(Errc::kInvalidArgument, "no capture was announced on this stream");
  }
  drop_announcement(stream);
  clear_joined_streams();
  streams_.refresh(stream);
}

void Captures::expect(StreamState& stream) {
  expectations_.push_back({&stream, std::this_thread::get_id(), backend_.now()});
  announce(stream);
}

void Captures::end_expectations() {
  std::erase_if(expectations_, [this](const Expectation& it) {
    if (it.thread != std::this_thread::get_id()) return false;
    drop_announcement(*it.stream);
    return true;
  });
  clear_joined_streams();
}

void Captures::drop_announcement(StreamState& stream) {
  streams_.count_announcement(stream, -1);
  if (stream.durable_) streams_.refresh(stream);
}

// Other streams join a capture by waiting for its events. They have all left it when it ends.
void Captures::clear_joined_streams() {
  const auto announced = [](const StreamState& it) { return it.announced_captures_ > 0; };
  if (std::ranges::any_of(streams_, announced)) return;
  assume_unreachable_ended();
  for (StreamState& stream : streams_) stream.capture_unresolved_ = false;
}

// The expecting thread makes no other call before it begins the capture. So if that thread is
// calling now and the stream is not capturing, the capture has failed.
bool Captures::is_over(const Expectation& expectation) {
  StreamState& stream = *expectation.stream;
  if (stream.durable_ && &stream != &streams_.default_stream() && streams_.refresh(stream) &&
      (stream.capturing_ || expectation.thread == std::this_thread::get_id())) {
    return true;
  }
  return backend_.now() - expectation.since > kCaptureTimeout;
}

bool Captures::review() {
  std::erase_if(expectations_, [this](const Expectation& it) {
    if (!is_over(it)) return false;
    // A stream that cannot be asked may be capturing still.
    it.stream->capture_unresolved_ |= !it.stream->durable_;
    drop_announcement(*it.stream);
    return true;
  });
  for (StreamState& stream : streams_) {
    if (stream.announced_captures_ > 0) return true;
    if (!stream.capturing_) continue;
    if (stream.durable_) {
      streams_.refresh(stream);
    } else if (backend_.now() - stream.seen_capturing_at_ > kCaptureTimeout) {
      streams_.set_capturing(stream, false);
    }
  }
  return streams_.may_be_capturing();
}

bool Captures::any_found() {
  if (any_known()) return true;
  for (StreamState& stream : streams_) {
    if (stream.fenced_) streams_.refresh(stream);
  }
  return streams_.may_be_capturing();
}

bool Captures::allow_device_wide_call() {
  return !any_found() && std::ranges::none_of(streams_, [](const StreamState& it) {
    return it.kind_ != StreamKind::kDefault && it.capture_unresolved_;
  });
}

void Captures::assume_unreachable_ended() {
  for (StreamState& stream : streams_) {
    if (!stream.durable_) streams_.set_capturing(stream, false);
  }
}

}  // namespace tally
