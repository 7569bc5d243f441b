#include "allocator/streams/stream_events.h"

#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

/// Once a stream has this many, its newest event is recorded again instead of adding another.
constexpr std::size_t kMostEvents = 256;

}  // namespace

StreamEvents::~StreamEvents() {
  for (const auto& [device, events] : spare_) {
    for (const Event event : events) destroy(device, event);
  }
}

void StreamEvents::destroy_events_of(const StreamState& stream) {
  for (const StreamState::RecordedEvent& it : stream.events_) destroy(stream.device_, it.event);
}

void StreamEvents::destroy(int device, Event event) {
  attempt([&] { backend_.destroy_event(device, event); });
}

Event StreamEvents::peek_spare(int device) {
  std::vector<Event>& spare = spare_[device];
  if (spare.empty()) {
    spare.reserve(1);
    spare.push_back(backend_.create_event(device));
  }
  return spare.back();
}

bool StreamEvents::record(StreamState& stream, Epoch first, Epoch last, bool beside_capture) {
  // With green contexts an event may be for the whole device, which would break a capture.
  if (beside_capture && backend_.has_green_contexts(stream.device_)) return false;
  return attempt([&] {
    auto& events = stream.events_;
    if (events.size() >= kMostEvents && may_poll(beside_capture)) poll(stream);
    // An event on the default stream covers the work of every per-thread stream.
    const Stream handle = stream.belongs_to_other_thread() ? Stream::kDefault : stream.handle_;
    if (events.empty() || stream.anonymous_ ||
        (events.back().last < last && events.size() < kMostEvents)) {
      const Event event = peek_spare(stream.device_);
      backend_.record(stream.device_, event, handle);
      events.push_back({first, last, event});
      spare_[stream.device_].pop_back();
    } else {
      backend_.record(stream.device_, events.back().event, handle);
      events.back().last = last;
    }
    stream.recorded_up_to_ = last;
  });
}

bool StreamEvents::record_for_destroyed(StreamState& stream, Epoch last) {
  const Event event = peek_spare(stream.device_);
  if (!backend_.record_device(stream.device_, event)) return false;
  stream.events_.push_back({stream.owed_from_, last, event});
  spare_[stream.device_].pop_back();
  stream.owed_from_ = kNoEpoch;
  if (std::exchange(stream.fenced_, false)) {
    for (StreamState::RecordedEvent& it : stream.events_) it.first = stream.done_ + 1;
  }
  return true;
}

void StreamEvents::poll(StreamState& stream) {
  while (!stream.events_.empty()) {
    const StreamState::RecordedEvent oldest = stream.events_.front();
    const bool known_done = oldest.last != 0 && oldest.last <= stream.done_ && !stream.anonymous_;
    if (!known_done && !backend_.is_done(stream.device_, oldest.event)) return;
    spare_[stream.device_].push_back(oldest.event);
    stream.events_.pop_front();
    if (stream.fenced_) stream.done_ = std::max(stream.done_, oldest.last);
  }
}

}  // namespace tally
