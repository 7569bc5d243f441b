#include "allocator/streams/stream_table.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
namespace {

void tell_of_destroyed_durable_stream() {
  static std::atomic_flag told;
  if (told.test_and_set()) return;
  tell_user(
      "a stream has been destroyed under streams=durable, so the driver was given a dead handle, "
      "which can crash it. Set streams=transient for a job that destroys streams");
}

}  // namespace

StreamTable::StreamTable(Backend& backend, std::optional<int> device, bool durable_streams)
    : backend_(backend), device_(device), durable_streams_(durable_streams) {
  if (device) {
    add(key_of(Stream::kDefault, StreamKind::kDefault, *device, {}), *device, StreamKind::kDefault);
  } else {
    streams_.emplace_back();
  }
}

StreamTable::~StreamTable() {
  for (const StreamState& stream : streams_) events_.destroy_events_of(stream);
}

StreamTable::Key StreamTable::key_of(Stream handle, StreamKind kind, int device,
                                     std::thread::id thread) {
  if (kind == StreamKind::kDefault) return {Stream::kDefault, device, {}};
  return {handle, device, kind == StreamKind::kPerThread ? thread : std::thread::id()};
}

bool StreamTable::is_another_stream(const StreamState& known, StreamInfo info) {
  return !info.capturing && known.id_.value_or(info.id) != info.id;
}

StreamState& StreamTable::add(const Key& key, int device, StreamKind kind) {
  StreamState*& latest = by_handle_[key];
  StreamState& stream = streams_.emplace_back();
  latest = &stream;
  stream.handle_ = std::get<Stream>(key);
  stream.device_ = stream.named_on_ = device;
  stream.kind_ = kind;
  stream.thread_ = std::this_thread::get_id();
  if (kind == StreamKind::kDefault) {
    stream.id_ = 0;
    stream.durable_ = true;
    stream.fenced_ = device == device_;
  }
  return stream;
}

StreamState& StreamTable::resolve(int device, Stream handle, OnFailure on_failure,
                                  Lifetime lifetime) {
  const StreamKind kind = backend_.stream_kind(handle);
  if (kind == StreamKind::kDefault && device == device_) return default_stream();
  const Key key = key_of(handle, kind, device, std::this_thread::get_id());
  const auto found = by_handle_.find(key);
  StreamState* stream = found != by_handle_.end() ? found->second : nullptr;
  if (stream == nullptr) stream = &add(key, device, kind);
  try {
    const StreamInfo info = backend_.describe_stream(device, handle);
    if (stream->destroyed_ || is_another_stream(*stream, info)) {
      mark_destroyed(*stream);
      stream = &add(key, device, kind);
    }
    update(*stream, info);
  } catch (const Error& error) {
    note_failure(*stream, error);
    if (on_failure == OnFailure::kThrow) throw;
    note_tolerated_error(error);
  }
  if (kind == StreamKind::kCreated && !stream->destroyed_) {
    if (lifetime == Lifetime::kDurable) make_durable(*stream);
    if (device == device_) recent_ = stream;
  }
  return *stream;
}

bool StreamTable::unchanged(const StreamState& stream) const noexcept {
  StreamInfo info;
  return attempt([&] { info = backend_.describe_stream(*device_, stream.handle_); }) &&
         !info.capturing && stream.id_ == info.id;
}

bool StreamTable::refresh(StreamState& stream) {
  if (stream.destroyed_ || stands_for_host(stream)) return false;
  try {
    if (stream.belongs_to_other_thread()) {
      stream.unusable_ = backend_.describe_stream(stream.device_, Stream::kDefault).capturing;
      return true;
    }
    const StreamInfo info = backend_.describe_stream(stream.device_, stream.handle_);
    if (is_another_stream(stream, info)) {
      mark_destroyed(stream);
    } else {
      update(stream, info);
    }
    return true;
  } catch (const std::exception& error) {
    note_failure(stream, error);
    note_tolerated_error(error);
    return false;
  }
}

void StreamTable::note_failure(StreamState& stream, const std::exception& error) {
  stream.unusable_ = true;
  if (stream.kind_ == StreamKind::kCreated &&
      dynamic_cast<const DestroyedStream*>(&error) != nullptr) {
    stream.owes_for_own_block_ = true;
    mark_destroyed(stream);
  }
}

void StreamTable::update(StreamState& stream, StreamInfo info) {
  set_capturing(stream, info.capturing);
  stream.capture_unresolved_ = info.capturing;
  if (!info.capturing && !stream.id_) {
    stream.device_ = backend_.stream_device(stream.device_, stream.handle_);
    stream.id_ = info.id;
    stream.anonymous_ = info.anonymous;
    if (durable_streams_ && stream.kind_ == StreamKind::kCreated) make_durable(stream);
  }
  stream.unusable_ = info.capturing || stream.announced_captures_ > 0;
  if (stream.owes_event() && !stream.unusable_) record_event(stream);
}

void StreamTable::make_durable(StreamState& stream) {
  if (std::exchange(stream.durable_, true) || stream.device_ != device_) return;
  // Its events so far each cover a single free, and no whole epoch. The next fence covers those
  // frees, and any event that it owes.
  stream.fenced_ = true;
  stream.durable_since_ = epoch_;
  for (StreamState::RecordedEvent& it : stream.events_) it.first = it.last = 0;
  stream.recorded_up_to_ = 0;
  stream.owed_from_ = kNoEpoch;
}

void StreamTable::mark_destroyed(StreamState& stream) {
  if (stream.destroyed_) return;
  set_capturing(stream, false);
  stream.capture_unresolved_ = false;
  // An event that became owed while the id could not be read is really owed by the new stream with
  // this handle, and can be recorded there. One for the old stream's own blocks cannot.
  stream.unusable_ = stream.owes_for_own_block_;
  if (stream.owes_event()) record_event(stream);
  stream.destroyed_ = stream.unusable_ = true;
  stream.durable_ = false;
  if (recent_ == &stream) recent_ = nullptr;
  if (!stream.fenced_) return;
  // It may have used any block since its last fence. So it stays fenced, which holds all of those
  // back until an event or a wait has covered the whole device.
  owe_event(stream);
  // The user cannot prevent a green context's streams from ending with it.
  if (!backend_.has_green_contexts(stream.device_)) tell_of_destroyed_durable_stream();
}

void StreamTable::forget(Iterator stream) {
  const auto entry =
      by_handle_.find(key_of(stream->handle_, stream->kind_, stream->named_on_, stream->thread_));
  if (entry != by_handle_.end() && entry->second == &*stream) by_handle_.erase(entry);
  recent_ = nullptr;
  streams_.erase(stream);
}

void StreamTable::set_capturing(StreamState& stream, bool capturing) {
  capture_signs_ += static_cast<int>(capturing) - static_cast<int>(stream.capturing_);
  if (capturing && !stream.capturing_) {
    ++stream.captures_seen_;
    ++captures_so_far_;
  }
  stream.capturing_ = capturing;
  if (capturing) stream.seen_capturing_at_ = backend_.now();
}

void StreamTable::count_announcement(StreamState& stream, int change) {
  stream.announced_captures_ += change;
  stream.references_ += change;
  capture_signs_ += change;
  if (change > 0) ++captures_so_far_;
}

void StreamTable::record_event(StreamState& stream) {
  const Epoch first = std::min(stream.owed_from_, epoch_);
  if (!stream.unusable_ && events_.record(stream, first, epoch_, may_be_capturing())) {
    stream.owed_from_ = kNoEpoch;
    stream.owes_for_own_block_ = false;
  } else if (!stream.fenced_) {
    stream.owed_from_ = first;
    stream.owed_until_ = epoch_;
  }
}

void StreamTable::owe_event(StreamState& stream) const {
  stream.owed_from_ = std::min(stream.owed_from_, epoch_);
  stream.owed_until_ = epoch_;
  stream.owes_for_own_block_ = stream.may_be_destroyed_ = true;
}

}  // namespace tally
