#include "allocator/stream_clock.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "accounting/text.h"

namespace tally {
namespace {

using namespace std::chrono_literals;
using Kind = StreamKind;

/// Past this, a stream's newest marker is recorded again instead of adding one.
constexpr std::size_t kMostMarkers = 256;

/// A stream that may have been destroyed cannot be asked whether its capture has ended. Nothing
/// that waits on this is unsafe beside such a capture, so the doubt may lapse.
constexpr Nanos kCaptureDoubt = 5s;

void tell_of_broken_promise() {
  static std::atomic_flag told;
  if (told.test_and_set()) return;
  tell_user(
      "a stream has been destroyed under streams=durable, so the driver was given a dead handle, "
      "which can crash it. Set streams=transient for a job that destroys streams");
}

}  // namespace

StreamClock::StreamClock(Backend& backend, std::optional<int> device, bool durable_streams)
    : backend_(backend), device_(device), durable_streams_(durable_streams) {
  if (device) {
    add(key_of(Stream::kDefault, Kind::kDefault, *device, {}), *device, Kind::kDefault);
  } else {
    timelines_.emplace_back();
  }
}

StreamClock::~StreamClock() {
  const auto destroy = [this](int device, Event event) {
    attempt([&] { backend_.destroy_event(device, event); });
  };
  for (const Timeline& stream : timelines_) {
    for (const Timeline::Marker& marker : stream.markers) destroy(stream.device, marker.event);
  }
  for (const auto& [device, events] : spare_events_) {
    for (const Event event : events) destroy(device, event);
  }
}

StreamClock::Key StreamClock::key_of(Stream handle, Kind kind, int device, std::thread::id thread) {
  if (kind == Kind::kDefault) return {Stream::kDefault, device, {}};
  return {handle, device, kind == Kind::kPerThread ? thread : std::thread::id()};
}

Timeline& StreamClock::add(const Key& key, int device, Kind kind) {
  Timeline*& latest = by_handle_[key];
  Timeline& stream = timelines_.emplace_back();
  latest = &stream;
  stream.handle = std::get<Stream>(key);
  stream.device = device;
  stream.kind = kind;
  stream.thread = std::this_thread::get_id();
  if (kind == Kind::kDefault) {
    stream.id = 0;
    stream.durable = true;
    stream.fenced = device == device_;
  }
  return stream;
}

Timeline& StreamClock::present(int device, Stream handle, bool strict, Lifetime lifetime) {
  const Kind kind = backend_.stream_kind(handle);
  if (kind == Kind::kDefault && device == device_) return home();
  const Key key = key_of(handle, kind, device, std::this_thread::get_id());
  const auto found = by_handle_.find(key);
  Timeline* stream = found != by_handle_.end() ? found->second : nullptr;
  if (stream == nullptr) stream = &add(key, device, kind);
  try {
    const StreamInfo info = backend_.describe_stream(device, handle);
    if (stream->dead || (!info.capturing && stream->id.value_or(info.id) != info.id)) {
      bury(*stream);
      stream = &add(key, device, kind);
    }
    observe(*stream, info);
  } catch (const Error& error) {
    note_failure(*stream, error);
    if (strict) throw;
  }
  if (lifetime == Lifetime::kDurable && kind == Kind::kCreated && !stream->dead) {
    make_durable(*stream);
  }
  if (kind == Kind::kCreated && device == device_ && !stream->dead) recent_ = stream;
  return *stream;
}

bool StreamClock::unchanged(const Timeline& stream) const noexcept {
  StreamInfo info;
  return attempt([&] { info = backend_.describe_stream(*device_, stream.handle); }) &&
         !info.capturing && stream.id == info.id;
}

bool StreamClock::refresh(Timeline& stream) {
  if (stream.dead || is_host(stream)) return false;
  try {
    if (out_of_reach(stream)) {
      stream.unusable = backend_.describe_stream(stream.device, Stream::kDefault).capturing;
      return true;
    }
    const StreamInfo info = backend_.describe_stream(stream.device, stream.handle);
    if (!info.capturing && stream.id.value_or(info.id) != info.id) {
      bury(stream);
    } else {
      observe(stream, info);
    }
    return true;
  } catch (const std::exception& error) {
    note_failure(stream, error);
    return false;
  }
}

void StreamClock::note_failure(Timeline& stream, const std::exception& error) {
  stream.unusable = true;
  if (stream.kind != Kind::kCreated || dynamic_cast<const DeadStream*>(&error) == nullptr) return;
  stream.debt_is_its_own = true;
  bury(stream);
}

bool StreamClock::out_of_reach(const Timeline& stream) {
  return stream.kind == Kind::kPerThread && stream.thread != std::this_thread::get_id();
}

void StreamClock::observe(Timeline& stream, StreamInfo info) {
  set_capturing(stream, info.capturing);
  stream.capture_unresolved = info.capturing;
  if (!info.capturing && !stream.id) {
    stream.device = backend_.stream_device(stream.device, stream.handle);
    stream.id = info.id;
    stream.anonymous = info.anonymous;
    if (durable_streams_ && stream.kind == Kind::kCreated) make_durable(stream);
  }
  stream.unusable = info.capturing || stream.announced_captures > 0;
  if (stream.debt != kNoEpoch && !stream.unusable) mark(stream);
}

void StreamClock::make_durable(Timeline& stream) {
  if (std::exchange(stream.durable, true) || stream.device != device_) return;
  // The markers so far stand behind single frees, and vouch for no whole epoch. The next fence
  // covers those frees, and any debt.
  stream.fenced = true;
  stream.durable_since = epoch_;
  for (Timeline::Marker& marker : stream.markers) marker.first = marker.last = 0;
  stream.marked = 0;
  stream.debt = kNoEpoch;
}

// A debt that was run up while the id could not be read belongs to the handle's new stream, which
// is alive and can pay it. The dead stream's own blocks have to wait for the whole device.
void StreamClock::bury(Timeline& stream) {
  if (stream.dead) return;
  set_capturing(stream, false);
  stream.capture_unresolved = false;
  stream.unusable = stream.debt_is_its_own;
  if (stream.debt != kNoEpoch) mark(stream);
  stream.dead = stream.unusable = true;
  stream.durable = false;
  if (recent_ == &stream) recent_ = nullptr;
  if (!stream.fenced) return;
  // It may have used any block since its last fence. So it stays fenced, and holds all of those
  // back, until the whole device has been covered. A green context's streams end with it.
  mark_later(stream);
  if (!backend_.has_green_contexts(stream.device)) tell_of_broken_promise();
}

void StreamClock::mark(Timeline& stream) {
  if (!stream.unusable && record(stream, std::min(stream.debt, epoch_), epoch_)) {
    stream.debt = kNoEpoch;
    stream.debt_is_its_own = false;
  } else if (!stream.fenced) {
    stream.debt = std::min(stream.debt, epoch_);
    stream.latest_debt = epoch_;
  }
}

void StreamClock::mark_later(Timeline& stream) const {
  stream.debt = std::min(stream.debt, epoch_);
  stream.latest_debt = epoch_;
  stream.debt_is_its_own = stream.may_be_gone = true;
}

bool StreamClock::may_touch_whole_device() {
  return !capture_found() && std::ranges::none_of(timelines_, [](const Timeline& it) {
    return it.kind != Kind::kDefault && it.capture_unresolved;
  });
}

// Pinned memory's clock does not know of the captures on its streams' devices.
void StreamClock::mark_destroyed() {
  const auto owes = [this](const Timeline& it) {
    return it.dead && it.debt != kNoEpoch && it.device == device_;
  };
  if (std::ranges::none_of(timelines_, owes) || !may_touch_whole_device()) return;
  for (Timeline& stream : timelines_) {
    if (!owes(stream)) continue;
    const Event event = spare_event(stream.device);
    if (!backend_.record_device(stream.device, event)) return;
    stream.markers.push_back({stream.debt, epoch_, event});
    spare_events_[stream.device].pop_back();
    stream.debt = kNoEpoch;
    if (!std::exchange(stream.fenced, false)) continue;
    for (Timeline::Marker& marker : stream.markers) marker.first = stream.done + 1;
  }
}

void StreamClock::wait_for_destroyed(Lock& lock) {
  std::set<int> devices;
  for (const Timeline& it : timelines_) {
    if (it.debt != kNoEpoch && (it.dead || it.may_be_gone)) devices.insert(it.device);
  }
  for (const int device : devices) {
    if (!may_touch_whole_device()) return;
    const Epoch covered = epoch_;
    tick();
    {
      const Unlocked waiting(lock);
      backend_.synchronize(device);
    }
    for (Timeline& it : timelines_) {
      if (it.device != device || it.debt > covered || !(it.dead || it.may_be_gone)) continue;
      it.debt = it.latest_debt > covered ? covered + 1 : kNoEpoch;
      if (it.dead) it.fenced = false;
    }
  }
}

// The event stays among the spare ones until the caller has found a place for it.
Event StreamClock::spare_event(int device) {
  std::vector<Event>& spare = spare_events_[device];
  if (spare.empty()) {
    spare.reserve(1);
    spare.push_back(backend_.create_event(device));
  }
  return spare.back();
}

bool StreamClock::record(Timeline& stream, Epoch first, Epoch last) {
  // Beside green contexts an event may be for the whole device, which would break a capture.
  if (may_be_capturing() && backend_.has_green_contexts(stream.device)) return false;
  return attempt([&] {
    auto& markers = stream.markers;
    if (markers.size() >= kMostMarkers && may_poll()) poll(stream);
    const Stream handle = out_of_reach(stream) ? Stream::kDefault : stream.handle;
    if (markers.empty() || stream.anonymous ||
        (markers.back().last < last && markers.size() < kMostMarkers)) {
      const Event event = spare_event(stream.device);
      backend_.record(stream.device, event, handle);
      markers.push_back({first, last, event});
      spare_events_[stream.device].pop_back();
    } else {
      backend_.record(stream.device, markers.back().event, handle);
      markers.back().last = last;
    }
    stream.marked = last;
  });
}

bool StreamClock::fence(Epoch epoch) {
  if (epoch >= epoch_) tick();
  if (capture_seen()) return false;
  bool complete = true;
  for (Timeline& stream : timelines_) {
    if (stream.durable && stream.debt != kNoEpoch) refresh(stream);
    if (!stream.fenced || stream.marked >= epoch) continue;
    refresh(stream);
    if (backend_.has_green_contexts(stream.device) && capture_found()) return false;
    const Epoch closed = epoch_ - 1;
    // An idle stream needs no marker, and an event on it would take a moment to complete.
    bool idle = false;
    if (stream.unusable ||
        !attempt([&] { idle = backend_.is_idle(stream.device, stream.handle); })) {
      complete = false;
    } else if (idle && (!stream.anonymous || stream.markers.empty())) {
      stream.done = stream.marked = closed;
    } else {
      complete &= record(stream, closed, closed);
    }
  }
  return complete;
}

// Some releases of HIP break a global capture at any other thread's query.
bool StreamClock::may_poll() const {
  return capture_signs_ == 0 || backend_.type() != DeviceType::kHip;
}

void StreamClock::poll() {
  if (!may_poll() && review_captures()) return;
  for (Timeline& stream : timelines_) {
    if (!stream.capturing && stream.announced_captures == 0) poll(stream);
  }
}

void StreamClock::poll(Timeline& stream) {
  while (!stream.markers.empty()) {
    const Timeline::Marker oldest = stream.markers.front();
    const bool vouched_for = oldest.last != 0 && oldest.last <= stream.done && !stream.anonymous;
    if (!vouched_for && !backend_.is_done(stream.device, oldest.event)) return;
    spare_events_[stream.device].push_back(oldest.event);
    stream.markers.pop_front();
    if (stream.fenced) stream.done = std::max(stream.done, oldest.last);
  }
}

Epoch StreamClock::reached(const Timeline& stream) {
  if (stream.fenced) return stream.done;
  return stream.markers.empty() ? kNoEpoch : stream.markers.front().first - 1;
}

Epoch StreamClock::safe(const Timeline* taker) const {
  Epoch safe = epoch_ - 1;
  for (const Timeline& stream : timelines_) {
    if (&stream != taker) safe = std::min(safe, reached(stream));
  }
  return safe;
}

bool StreamClock::passed(const Timeline& stream, Epoch epoch) const {
  return epoch < stream.debt && epoch <= reached(stream);
}

Epoch StreamClock::passed_by_fenced() const {
  Epoch least = kNoEpoch;
  for (const Timeline& stream : timelines_) {
    if (stream.fenced) least = std::min(least, stream.done);
  }
  return least;
}

void StreamClock::wait(Lock& lock, Epoch epoch, const Timeline* taker) {
  for (poll(); !capture_seen(); poll()) {
    const auto behind = std::find_if(timelines_.begin(), timelines_.end(), [&](const Timeline& it) {
      return &it != taker && !it.markers.empty() && reached(it) < epoch;
    });
    if (behind == timelines_.end()) return;
    // Events live as long as the clock. If this one is reused meanwhile, the poll sorts it out.
    const int device = behind->device;
    const Event event = behind->markers.front().event;
    const Unlocked waiting(lock);
    backend_.wait(device, event);
  }
}

void StreamClock::wait_for_present(Lock& lock, const Timeline* taker) {
  const Epoch present = epoch_;
  fence(present);
  wait(lock, present, taker);
}

void StreamClock::wait_at_most(Lock& lock, Epoch epoch, Nanos patience) {
  const Nanos deadline = backend_.now() + patience;
  Nanos nap = 20us;
  for (poll(); safe() < epoch && backend_.now() < deadline && !capture_seen(); poll()) {
    const Unlocked waiting(lock);
    backend_.pause(nap);
    nap = std::min<Nanos>(nap * 2, 1ms);
  }
}

bool StreamClock::all_idle(Timeline* caller) {
  if (capture_seen()) return false;
  for (Timeline& stream : timelines_) {
    if (is_host(stream)) continue;
    if (stream.durable || &stream == caller) {
      refresh(stream);
      if (stream.unusable || !backend_.is_idle(stream.device, stream.handle)) return false;
    } else if (!stream.markers.empty()) {
      return false;
    }
  }
  return true;
}

void StreamClock::announce_capture(Timeline& stream) {
  ++stream.announced_captures;
  ++stream.users;
  ++capture_signs_;
}

void StreamClock::drop_announcement(Timeline& stream) {
  --stream.announced_captures;
  --stream.users;
  --capture_signs_;
  if (stream.durable) refresh(stream);
}

void StreamClock::withdraw_capture(Timeline& stream) {
  drop_announcement(stream);
  forget_forks();
  refresh(stream);
}

// Streams that were forked into a capture have left it when it ends.
void StreamClock::forget_forks() {
  if (std::none_of(timelines_.begin(), timelines_.end(),
                   [](const Timeline& it) { return it.announced_captures > 0; })) {
    drop_doubts();
    for (Timeline& stream : timelines_) stream.capture_unresolved = false;
  }
}

void StreamClock::expect_capture(Timeline& stream) {
  expectations_.push_back({&stream, std::this_thread::get_id(), backend_.now()});
  announce_capture(stream);
}

void StreamClock::end_expectations() {
  std::erase_if(expectations_, [this](const Expectation& it) {
    if (it.thread != std::this_thread::get_id()) return false;
    drop_announcement(*it.stream);
    return true;
  });
  forget_forks();
}

// The expecting thread does nothing else before it begins the capture. If it is back, and the
// stream is not capturing, the capture has failed.
bool StreamClock::lapsed(const Expectation& expectation) {
  Timeline& stream = *expectation.stream;
  if (stream.durable && &stream != &home() && refresh(stream) &&
      (stream.capturing || expectation.thread == std::this_thread::get_id())) {
    return true;
  }
  return backend_.now() - expectation.since > kCaptureDoubt;
}

void StreamClock::set_capturing(Timeline& stream, bool capturing) {
  capture_signs_ += static_cast<int>(capturing) - static_cast<int>(stream.capturing);
  if (capturing && !stream.capturing) ++stream.captures;
  stream.capturing = capturing;
  if (capturing) stream.seen_capturing = backend_.now();
}

bool StreamClock::review_captures() {
  std::erase_if(expectations_, [this](const Expectation& it) {
    if (!lapsed(it)) return false;
    drop_announcement(*it.stream);
    return true;
  });
  for (Timeline& stream : timelines_) {
    if (stream.announced_captures > 0) return true;
    if (!stream.capturing) continue;
    if (stream.durable) {
      refresh(stream);
    } else if (backend_.now() - stream.seen_capturing > kCaptureDoubt) {
      set_capturing(stream, false);
    }
  }
  return capture_signs_ > 0;
}

bool StreamClock::capture_found() {
  if (capture_seen()) return true;
  for (Timeline& stream : timelines_) {
    if (stream.fenced) refresh(stream);
  }
  return capture_signs_ > 0;
}

void StreamClock::drop_doubts() {
  for (Timeline& stream : timelines_) {
    if (!stream.durable) set_capturing(stream, false);
  }
}

void StreamClock::forget(std::list<Timeline>::iterator stream) {
  std::erase_if(by_handle_, [&](const auto& entry) { return entry.second == &*stream; });
  set_capturing(*stream, false);
  recent_ = nullptr;
  timelines_.erase(stream);
}

}  // namespace tally
