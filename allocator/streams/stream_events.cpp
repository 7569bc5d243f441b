#include "allocator/streams/stream_events.h"

#include <absl/cleanup/cleanup.h>
#include <algorithm>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

/// Once a stream has this many, its newest event is recorded again where that is safe.
constexpr std::size_t kMostEvents = 256;

}  // namespace

StreamEvents::~StreamEvents() {
  for (const auto& [device, events] : spare_) {
    for (const Event event : events) destroy(device, event);
  }
  for (const auto& [device, event] : spoiled_) destroy(device, event);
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

bool StreamEvents::has_plenty(const StreamState& stream) {
  return stream.events_.size() >= kMostEvents;
}

bool StreamEvents::record(StreamState& stream, Epoch first, Epoch last, bool named) {
  bool recorded = false;
  attempt([&] {
    const int device = stream.device_;
    Gate& gate = *backend_.gate();
    auto& events = stream.events_;
    if (has_plenty(stream) && !(polls_break_captures() && gate.has_signs(Gate::kAnyDevice))) {
      poll(stream);
    }
    // An event on the default stream covers the work of every per-thread stream.
    const Stream handle = stream.belongs_to_other_thread() ? Stream::kDefault : stream.handle_;
    const bool may_be_captured = !named && stream.kind_ == StreamKind::kCreated;
    const bool is_new = events.empty() || stream.anonymous_ || may_be_captured ||
                        (events.back().last < last && !has_plenty(stream));
    const Event event = is_new ? peek_spare(device) : events.back().event;
    if (is_new) spoiled_.reserve(spoiled_.size() + 1);
    if (backend_.needs_device_event(device, handle)) {
      const std::optional<DevicePass> pass = gate.to_stop(backend_, device);
      if (!pass) return;
      backend_.record_device(*pass, device, event);
    } else {
      backend_.record(device, event, handle);
    }
    if (is_new) {
      spare_[device].pop_back();
      absl::Cleanup spoil = [&] { spoiled_.emplace_back(device, event); };
      // The record has then done the capture no harm, as long as the event is never looked at.
      if (may_be_captured && backend_.is_capturing(device, handle)) return;
      events.push_back({first, last, event});
      std::move(spoil).Cancel();
    }
    events.back().last = stream.recorded_up_to_ = last;
    recorded = true;
  });
  return recorded;
}

void StreamEvents::record_free(StreamState& stream, Epoch epoch, bool named) {
  const Epoch first = std::min(stream.owed_from_, epoch);
  if (!stream.unusable_ && record(stream, first, epoch, named)) {
    stream.owed_from_ = kNoEpoch;
    stream.owes_for_own_block_ = false;
  } else if (!stream.fenced_) {
    stream.owed_from_ = first;
    stream.owed_until_ = epoch;
  }
}

void StreamEvents::owe(StreamState& stream, Epoch epoch) {
  stream.owed_from_ = std::min(stream.owed_from_, epoch);
  stream.owed_until_ = epoch;
  stream.owes_for_own_block_ = stream.may_be_destroyed_ = true;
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
