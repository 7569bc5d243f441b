#include "allocator/streams/fences.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/attempt.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

/// A fence costs a microsecond or so for each stream, so this keeps it under 0.1% of the time.
constexpr Nanos kFencePeriodPerStream = 2ms;

/// Up to this many streams, each miss may fence and poll. Beyond that, a turn comes after so much
/// time, or so many bytes from the driver, for each stream.
constexpr std::size_t kFewStreams = 32;
constexpr Nanos kTurnPeriodPerStream = 400us;
constexpr Bytes kDriverWorkPerStream = 512 * kKiB;

}  // namespace

bool Fences::fence(Epoch epoch) {
  if (epoch >= streams_.epoch()) streams_.close_epoch();
  if (captures_.any_known()) return false;
  bool complete = true;
  for (StreamState& stream : streams_) {
    if (stream.durable_ && stream.owes_event()) streams_.refresh(stream);
    if (!stream.fenced_ || stream.recorded_up_to_ >= epoch) continue;
    streams_.refresh(stream);
    if (backend_.has_green_contexts(stream.device_) && captures_.any_found()) return false;
    const Epoch closed = streams_.epoch() - 1;
    // An idle stream needs no event, and one would take a moment to complete.
    bool idle = false;
    if (stream.unusable_ ||
        !attempt([&] { idle = backend_.is_idle(stream.device_, stream.handle_); })) {
      complete = false;
    } else if (idle && (!stream.anonymous_ || stream.events_.empty())) {
      stream.done_ = stream.recorded_up_to_ = closed;
    } else {
      complete &= streams_.events().record(stream, closed, closed, streams_.may_be_capturing());
    }
  }
  return complete;
}

// If fences were recorded only at a miss, memory would look newly freed however long it had been
// idle, and another stream would ask the driver for more instead of taking it.
void Fences::fence_periodically() {
  if (streams_.size() < 2) return;
  const Nanos now = backend_.now();
  if (now - periodic_fence_at_ < kFencePeriodPerStream * streams_.size()) return;
  periodic_fence_at_ = now;
  // A stream that is not durable may be a blocking one, which an event on the default stream would
  // hold up.
  if (std::ranges::all_of(streams_, &StreamState::durable) && fence(streams_.epoch())) poll();
}

bool Fences::take_turn() {
  const std::size_t count = streams_.size();
  if (count <= kFewStreams) return true;
  const Nanos now = backend_.now();
  if (now - last_turn_ < kTurnPeriodPerStream * count &&
      driver_work_ < kDriverWorkPerStream * count) {
    return false;
  }
  last_turn_ = now;
  driver_work_ = 0;
  return true;
}

// The smallest request takes a page or a segment of 2 MiB.
void Fences::note_driver_work(Bytes size) {
  driver_work_ += round_up(size, 2 * kMiB);
}

void Fences::poll() {
  StreamEvents& events = streams_.events();
  if (!events.may_poll(streams_.may_be_capturing()) && captures_.any_known()) return;
  for (StreamState& stream : streams_) {
    if (!stream.capturing_ && stream.announced_captures_ == 0) events.poll(stream);
  }
}

Epoch Fences::safe(const StreamState* taker) {
  Epoch safe = streams_.epoch() - 1;
  for (const StreamState& stream : streams_) {
    if (&stream != taker) safe = std::min(safe, stream.reached());
  }
  known_safe_ = taker != nullptr ? std::min(safe, taker->reached()) : safe;
  return safe;
}

Epoch Fences::passed_by_fenced() const {
  Epoch least = kNoEpoch;
  for (const StreamState& stream : streams_) {
    if (stream.fenced_) least = std::min(least, stream.done_);
  }
  return least;
}

bool Fences::all_idle(StreamState* caller) {
  if (captures_.any_known()) return false;
  for (StreamState& stream : streams_) {
    if (streams_.stands_for_host(stream)) continue;
    if (stream.durable_ || &stream == caller) {
      streams_.refresh(stream);
      if (stream.unusable_ || !backend_.is_idle(stream.device_, stream.handle_)) return false;
    } else if (!stream.events_.empty()) {
      return false;
    }
  }
  return true;
}

void Fences::wait(Epoch epoch, const StreamState* taker) {
  for (poll(); !captures_.any_known(); poll()) {
    const auto behind = std::ranges::find_if(streams_, [&](const StreamState& it) {
      return &it != taker && !it.events_.empty() && it.reached() < epoch;
    });
    if (behind == streams_.end()) return;
    // No event is destroyed before the cache is. If another thread reuses this one meanwhile, the
    // wait may end early or late, and the next poll finds out.
    const int device = behind->device_;
    const Event event = behind->events_.front().event;
    const DeviceUnlock waiting(mutex_);
    backend_.wait(device, event);
  }
}

void Fences::wait_at_most(Epoch epoch, Nanos timeout) {
  const Nanos deadline = backend_.now() + timeout;
  Nanos nap = 20us;
  for (poll(); safe() < epoch && backend_.now() < deadline && !captures_.any_known(); poll()) {
    const DeviceUnlock waiting(mutex_);
    backend_.sleep(nap);
    nap = std::min<Nanos>(nap * 2, 1ms);
  }
}

void Fences::fence_and_wait(const StreamState* taker) {
  const Epoch current = streams_.epoch();
  fence(current);
  wait(current, taker);
}

bool Fences::wait_for_device() {
  const std::optional<int> device = streams_.device();
  if (!device || !captures_.allow_device_wide_call()) return false;
  const DeviceUnlock waiting(mutex_);
  backend_.synchronize(*device);
  return true;
}

void Fences::wait_for_devices(std::uint64_t peers) {
  if (!wait_for_device()) {
    throw Error(Errc::kCapturing,
                "a graph is being captured, which a wait for the device would break; call this "
                "once the capture has ended");
  }
  for (const StreamState& it : streams_) peers |= std::uint64_t{1} << it.device_;
  peers &= ~(std::uint64_t{1} << streams_.default_stream().device_);
  const DeviceUnlock waiting(mutex_);
  for (; peers != 0; peers &= peers - 1) backend_.synchronize(std::countr_zero(peers));
}

// Pinned memory has no device here, because it does not know of the captures on its streams' GPUs.
void Fences::fence_destroyed() {
  const auto owes = [device = streams_.device()](const StreamState& it) {
    return it.destroyed_ && it.owes_event() && it.device_ == device;
  };
  if (std::ranges::none_of(streams_, owes) || !captures_.allow_device_wide_call()) return;
  for (StreamState& stream : streams_) {
    if (owes(stream) && !streams_.events().record_for_destroyed(stream, streams_.epoch())) return;
  }
}

void Fences::wait_for_destroyed() {
  const auto unreachable = [](const StreamState& it) {
    return it.destroyed_ || it.may_be_destroyed_;
  };
  std::set<int> devices;
  for (const StreamState& it : streams_) {
    if (it.owes_event() && unreachable(it)) devices.insert(it.device_);
  }
  for (const int device : devices) {
    if (!captures_.allow_device_wide_call()) return;
    const Epoch covered = streams_.epoch();
    streams_.close_epoch();
    {
      const DeviceUnlock waiting(mutex_);
      backend_.synchronize(device);
    }
    for (StreamState& it : streams_) {
      if (it.device_ != device || it.owed_from_ > covered || !unreachable(it)) continue;
      it.owed_from_ = it.owed_until_ > covered ? covered + 1 : kNoEpoch;
      if (it.destroyed_) it.fenced_ = false;
    }
  }
}

}  // namespace tally
