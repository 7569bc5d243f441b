#include "allocator/streams/stream_table.h"

#include <atomic>
#include <bit>
#include <utility>

#include "base/attempt.h"
#include "base/text.h"

namespace tally {
StreamTable::StreamTable(DeviceDriver& driver, bool durable_streams)
    : steps_aside(driver.index && !driver.backend.malloc_replaced_by().empty()),
      events(driver.backend),
      driver_(driver),
      durable_streams_(durable_streams) {
  if (const std::optional<int> device = driver.index) {
    fenced_devices_ = std::uint64_t{1} << *device;
    add(key_of(Stream::kDefault, StreamKind::kDefault, *device, {}), *device, StreamKind::kDefault);
  } else {
    streams_.emplace_back().host_ = true;
  }
}

StreamTable::~StreamTable() {
  for (const StreamState& stream : streams_) {
    events.destroy_events_of(stream);
    if (stream.durable_) driver_.gate().unwatch(stream.name());
    if (stream.capture_unresolved_) driver_.gate().see_not_capturing(stream.name());
  }
}

StreamTable::Key StreamTable::key_of(Stream handle, StreamKind kind, int device,
                                     std::thread::id thread) {
  if (kind == StreamKind::kDefault) return {Stream::kDefault, device, {}};
  return {handle, device, kind == StreamKind::kPerThread ? thread : std::thread::id()};
}

bool StreamTable::is_another_stream(const StreamState& known, const Answer& answer) {
  return answer.has_id && known.id_.value_or(answer.info.id) != answer.info.id;
}

StreamState& StreamTable::add(const Key& key, int device, StreamKind kind) {
  StreamState*& latest = by_handle_[key];
  std::list<StreamState> one(1);
  StreamState& stream = one.front();
  stream.handle_ = std::get<Stream>(key);
  stream.device_ = stream.named_on_ = device;
  stream.kind_ = kind;
  stream.thread_ = std::this_thread::get_id();
  if (kind == StreamKind::kDefault) {
    stream.id_ = 0;
    make_durable(stream);
  }
  streams_.splice(streams_.end(), one);
  return *(latest = &stream);
}

void StreamTable::set_directory(StreamDirectory* directory) {
  if (directory_ != nullptr) return;
  directory_ = directory;
  undiscovered_ = fenced_devices_;
}

void StreamTable::add_peer(int device) {
  const std::uint64_t bit = std::uint64_t{1} << device;
  if (directory_ == nullptr || (fenced_devices_ & bit) != 0) return;
  add_bystander(device, Stream::kDefault);
  fenced_devices_ |= bit;
  undiscovered_ |= bit;
  for (StreamState& stream : streams_) {
    if (stream.device_ == device && stream.durable_) start_fencing(stream);
  }
}

void StreamTable::meet(Stream handle) {
  if (directory_ == nullptr || driver_.backend.stream_kind(handle) != StreamKind::kCreated) return;
  if (!durable_streams_) return directory_->meet(handle, driver_.backend.device_count());
  resolve(handle, Naming::kOther);
}

bool StreamTable::discover() noexcept {
  if (directory_ == nullptr) return true;
  return attempt([this] {
    for (std::uint64_t left = undiscovered_; left != 0; left &= left - 1) {
      const int device = std::countr_zero(left);
      const std::vector<Stream> handles = directory_->streams_of(device);
      for (const Stream handle : handles) add_bystander(device, handle);
      if (!handles.empty()) undiscovered_ &= ~(std::uint64_t{1} << device);
    }
    // The closed epochs' frees all came before this look.
    discovered_up_to_ = epoch_ - 1;
    if (!has_strangers()) before_strangers_ = epoch_ - 1;
  });
}

void StreamTable::add_bystander(int device, Stream handle) {
  const StreamKind kind = driver_.backend.stream_kind(handle);
  const Key key = key_of(handle, kind, device, {});
  if (const auto known = by_handle_.find(key); known != by_handle_.end() && known->second) {
    if (!known->second->durable_) resolve(handle, Naming::kOther, Lifetime::kDurable, device);
    return;
  }
  StreamState& stream = add(key, device, kind);
  make_durable(stream);
  stream.vouched_for_ = stream.bystander_ = true;
  stream.done_ = stream.recorded_up_to_ = discovered_up_to_;
  ++bystanders_;
}

StreamState& StreamTable::resolve(Stream handle, Naming naming, Lifetime lifetime,
                                  std::optional<int> named_on) {
  const int device = named_on ? *named_on : driver_.current();
  const StreamKind kind = driver_.backend.stream_kind(handle);
  if (kind == StreamKind::kDefault && device == driver_.index) return default_stream();

  const Key key = key_of(handle, kind, device, std::this_thread::get_id());
  const auto find = [&] {
    const auto found = by_handle_.find(key);
    return found != by_handle_.end() ? found->second : nullptr;
  };
  const bool vouched_for = kind == StreamKind::kCreated && lifetime == Lifetime::kDurable;
  StreamState* stream = find();
  if (stream == nullptr && directory_ != nullptr && kind == StreamKind::kCreated && !vouched_for) {
    discover();
    stream = find();
    if (stream == nullptr && !durable_streams_)
      directory_->meet(handle, driver_.backend.device_count());
  }
  if (stream == nullptr) {
    stream = &add(key, device, kind);
    stream->vouched_for_ = vouched_for;
  }
  if (std::exchange(stream->bystander_, false)) --bystanders_;
  try {
    const Answer answer = ask(*stream, naming, true);
    if (stream->destroyed_ || is_another_stream(*stream, answer)) {
      mark_destroyed(*stream);
      stream = &add(key, device, kind);
    }
    update(*stream, answer, true);
    // This is how a green context's stream becomes known as one.
    if (stream->vouched_for_ && naming == Naming::kOwn && !answer.info.capturing &&
        !std::exchange(stream->located_, true)) {
      driver_.backend.stream_device(device, handle);
    }
  } catch (const Error& error) {
    note_failure(*stream, error);
    if (naming == Naming::kOwn) throw;
    note_tolerated_error(error);
  }
  if (kind == StreamKind::kCreated && !stream->destroyed_) {
    if (vouched_for) {
      make_durable(*stream);
      stream->vouched_for_ = true;
    }
    if (device == driver_.index) recent_[slot_of(handle)] = stream;
  }
  return *stream;
}

StreamTable::Answer StreamTable::ask(const StreamState& stream, Naming naming, bool named) {
  const int device = stream.named_on_;
  const bool needs_id = stream.kind_ != StreamKind::kDefault && !stream.vouched_for_;
  const auto with_id = [&](const StreamPass& pass) {
    const StreamInfo info = driver_.backend.describe_stream(pass, device, stream.handle_);
    return Answer{info, !info.capturing};
  };
  if (needs_id && naming == Naming::kOwn) return with_id(Gate::to_ask_own());
  if (needs_id) {
    const auto pass = driver_.gate().to_ask(named ? std::optional(stream.handle_) : std::nullopt);
    if (pass) return with_id(*pass);
  }
  return {{.capturing = driver_.backend.is_capturing(device, stream.handle_)}};
}

bool StreamTable::unchanged(const StreamState& stream) const noexcept {
  bool same = false;
  attempt([&] {
    if (stream.vouched_for_) {
      same = !driver_.backend.is_capturing(*driver_.index, stream.handle_);
    } else {
      const StreamInfo info =
          driver_.backend.describe_stream(Gate::to_ask_own(), *driver_.index, stream.handle_);
      same = !info.capturing && stream.id_ == info.id;
    }
  });
  return same;
}

bool StreamTable::cover_free(StreamState& own, Stream& handle) {
  if (recent(own.handle_, Lifetime::kUnknown) != &own || own.anonymous_ ||
      own.device_ != driver_.index || driver_.gate().has_signs(own.device_)) {
    return false;
  }
  // Beside strangers, memory leaves its stream only after a wait for the device, so needs no event.
  if (handle == kNoStream) return has_strangers();
  try {
    const std::optional<StreamPass> pass = driver_.gate().to_ask(own.handle_);
    if (!pass) return false;
    const StreamInfo info = driver_.backend.describe_stream(*pass, own.device_, own.handle_);
    if (info.capturing || own.id_ != info.id) return false;
  } catch (const std::exception& error) {
    note_failure(own, error);
    note_tolerated_error(error);
    if (own.destroyed_) handle = kOwnStream;
    return false;
  }
  return events.record(own, epoch_, epoch_, true);
}

bool StreamTable::refresh(StreamState& stream, bool named) {
  if (stream.destroyed_ || stream.host_) return false;
  try {
    if (stream.belongs_to_other_thread()) {
      stream.unusable_ = driver_.backend.is_capturing(stream.device_, Stream::kDefault);
      return true;
    }
    const Answer answer = ask(stream, Naming::kOther, named);
    if (is_another_stream(stream, answer)) {
      mark_destroyed(stream);
    } else {
      update(stream, answer, named);
    }
    return true;
  } catch (const std::exception& error) {
    note_failure(stream, error);
    note_tolerated_error(error);
    return false;
  }
}

Freer StreamTable::find_freer(const Range& block, Stream handle, bool needs_asking) {
  StreamState& own = *block.free_list->stream;
  StreamState* freer = own.host_ && block.uses != nullptr ? block.uses->stream : &own;
  if (handle == kNoStream && own.kind_ == StreamKind::kCreated && !own.durable_)
    return {freer, true};
  if (!needs_asking) return {freer};
  // If the driver cannot say which GPU is current, the block's own streams are all that is known.
  int device = 0;
  if (handle < kNoStream && attempt([&] { device = driver_.current(); })) {
    freer = &resolve(handle, Naming::kOther, Lifetime::kUnknown, device);
  } else {
    refresh(*freer, !own.host_);
  }
  if (static std::atomic_flag told; freer->destroyed_) {
    tell_once(told,
              "a block was freed on a stream that had been destroyed, which the driver does not "
              "allow. Its memory is held until the whole device has finished its work, at the "
              "latest in the next explicit release. Free a stream's blocks before destroying it");
  }
  // A caller that names the block's own handle may not know that it is now another stream's.
  return {freer, own.destroyed_ && freer->handle_ == own.handle_};
}

void StreamTable::note_failure(StreamState& stream, const std::exception& error) {
  stream.unusable_ = true;
  if (stream.kind_ == StreamKind::kCreated &&
      dynamic_cast<const DestroyedStream*>(&error) != nullptr) {
    stream.owes_for_own_block_ = true;
    mark_destroyed(stream);
  }
}

void StreamTable::tell_gate(StreamState& stream, bool capturing) {
  const bool was_unresolved = std::exchange(stream.capture_unresolved_, capturing);
  set_capturing(stream, capturing);
  if (capturing) {
    driver_.gate().see_capturing(driver_.backend, stream.name());
  } else if (was_unresolved || driver_.gate().has_signs(stream.device_)) {
    driver_.gate().see_not_capturing(stream.name());
  }
}

void StreamTable::update(StreamState& stream, const Answer& answer, bool named) {
  stream.unusable_ = true;
  tell_gate(stream, answer.info.capturing);
  if (answer.has_id && !stream.id_) {
    if (!stream.durable_)
      stream.device_ = driver_.backend.stream_device(stream.device_, stream.handle_);
    stream.id_ = answer.info.id;
    stream.anonymous_ = answer.info.anonymous;
    if (durable_streams_ && stream.kind_ == StreamKind::kCreated) make_durable(stream);
  }
  const bool is_known = answer.has_id || stream.durable_ || stream.vouched_for_;
  stream.unusable_ = answer.info.capturing || stream.announced_captures_ > 0 || !is_known;
  if (stream.owes_event() && !stream.unusable_) events.record_free(stream, epoch_, named);
}

void StreamTable::make_durable(StreamState& stream) {
  if (stream.durable_) return;
  driver_.gate().watch(stream.name());
  stream.durable_ = true;
  if ((fenced_devices_ >> stream.device_ & 1) != 0) start_fencing(stream);
}

// Its events so far each cover a single free, and no whole epoch. The next fence covers those
// frees, and any event that it owes.
void StreamTable::start_fencing(StreamState& stream) const {
  stream.fenced_ = true;
  stream.durable_since_ = epoch_;
  for (StreamState::RecordedEvent& it : stream.events_) it.first = it.last = 0;
  stream.recorded_up_to_ = 0;
  stream.owed_from_ = kNoEpoch;
}

void StreamTable::mark_destroyed(StreamState& stream) {
  if (stream.destroyed_) return;
  tell_gate(stream, false);
  // An event that became owed while the id could not be read is really owed by the new stream with
  // this handle, and can be recorded there. One for the old stream's own blocks cannot.
  stream.unusable_ = stream.owes_for_own_block_;
  if (stream.owes_event()) events.record_free(stream, epoch_, false);
  stream.destroyed_ = stream.unusable_ = true;
  if (std::exchange(stream.durable_, false)) driver_.gate().unwatch(stream.name());
  stream.vouched_for_ = false;
  if (std::exchange(stream.bystander_, false)) --bystanders_;
  recent_[slot_of(stream.handle_)] = nullptr;
  if (!stream.fenced_) return;
  // It may have used any block since its last fence. So it stays fenced, which holds all of those
  // back until a wait has covered the whole device.
  StreamEvents::owe(stream, epoch_);
  // The user cannot prevent a green context's streams from ending with it.
  if (static std::atomic_flag told; !driver_.backend.has_green_contexts(stream.device_)) {
    tell_once(told,
              "a stream has been destroyed under streams=durable, so the driver was given a dead "
              "handle, which can crash it. Set streams=transient for a job that destroys streams");
  }
}

void StreamTable::forget(Iterator stream) {
  const auto entry =
      by_handle_.find(key_of(stream->handle_, stream->kind_, stream->named_on_, stream->thread_));
  if (entry != by_handle_.end() && entry->second == &*stream) by_handle_.erase(entry);
  recent_[slot_of(stream->handle_)] = nullptr;
  streams_.erase(stream);
}

void StreamTable::set_capturing(StreamState& stream, bool capturing) {
  capture_signs_ += static_cast<int>(capturing) - static_cast<int>(stream.capturing_);
  if (capturing && !stream.capturing_) ++stream.captures_seen_;
  stream.capturing_ = capturing;
}

void StreamTable::count_announcement(StreamState& stream, int change) {
  stream.announced_captures_ += change;
  stream.references_ += change;
  capture_signs_ += change;
}

}  // namespace tally
