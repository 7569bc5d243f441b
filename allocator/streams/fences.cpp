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
/// time for each stream, or so many bytes of misses: creating those takes about as long as fencing
/// it.
constexpr std::size_t kFewStreams = 32;
constexpr Nanos kTurnPeriodPerStream = 400us;
constexpr Bytes kMissedPerStream = 64 * kKiB;

}  // namespace

bool Fences::fence(Epoch epoch, Bytes at_stake) {
  if (epoch >= streams_.epoch()) streams_.close_epoch();
  if (is_passive || captures_.under_way() || !streams_.discover()) return false;
  if (const std::optional<int> device = driver_.index) {
    if (!attempt([&] { driver_.backend.check_context(*device); })) return false;
  }
  std::optional<bool> with_bystanders;
  bool complete = true;
  for (StreamState& stream : streams_) {
    if (stream.durable_ && stream.owes_event()) streams_.refresh(stream);
    if (!stream.fenced_ || stream.recorded_up_to_ >= epoch) continue;
    if (stream.bystander_ && !with_bystanders) with_bystanders = bystanders_turn(at_stake);
    const bool left_out = (stream.bystander_ && !with_bystanders.value_or(true)) ||
                          (at_stake != kUnlimited && StreamEvents::has_plenty(stream));
    complete &= !left_out && fence(stream);
  }
  return complete;
}

bool Fences::fence(StreamState& stream) {
  streams_.refresh(stream);
  if (stream.unusable_) return false;
  const Epoch closed = streams_.epoch() - 1;
  // An idle stream needs no event, and one would take a moment to complete. But the question would
  // break a capture that another thread has just begun, so only a default stream is asked.
  if (stream.kind_ == StreamKind::kDefault && !driver_.backend.has_green_contexts(stream.device_)) {
    const std::optional<StreamPass> pass = driver_.gate().to_ask();
    bool idle = false;
    if (pass &&
        !attempt([&] { idle = driver_.backend.is_idle(*pass, stream.device_, stream.handle_); })) {
      return false;
    }
    if (idle) {
      stream.done_ = stream.recorded_up_to_ = closed;
      return true;
    }
  }
  return streams_.events.record(stream, closed, closed, false);
}

bool Fences::bystanders_turn(Bytes at_stake) {
  const std::size_t count = streams_.bystanders_;
  const Nanos now = driver_.backend.now();
  if (now - bystanders_turn_at_ < kTurnPeriodPerStream * count &&
      at_stake < excess(kMissedPerStream * count, missed_since_bystanders_)) {
    return false;
  }
  bystanders_turn_at_ = now;
  missed_since_bystanders_ = 0;
  return true;
}

// If fences were recorded only at a miss, memory would look newly freed however long it had been
// idle, and another stream would ask the driver for more instead of taking it.
void Fences::fence_periodically() {
  if (streams_.named() < 2 || streams_.has_strangers()) return;
  const Nanos now = driver_.backend.now();
  if (now - periodic_fence_at_ < kFencePeriodPerStream * streams_.size()) return;
  periodic_fence_at_ = now;
  // A stream that is not durable may be a blocking one, which an event on the default stream would
  // hold up.
  if (std::ranges::all_of(streams_, &StreamState::durable_) && fence(streams_.epoch(), 0)) poll();
}

bool Fences::take_turn_to_poll() {
  const std::size_t count = streams_.named();
  if (count <= kFewStreams) return true;
  const Nanos now = driver_.backend.now();
  if (now - last_turn_ < kTurnPeriodPerStream * count && missed_ < kMissedPerStream * count) {
    return false;
  }
  last_turn_ = now;
  missed_ = 0;
  return true;
}

// The smallest request takes a page or a segment of 2 MiB.
void Fences::note_miss(Bytes size) {
  missed_ += round_up(size, 2 * kMiB);
  missed_since_bystanders_ += round_up(size, 2 * kMiB);
}

bool Fences::poll() {
  StreamEvents& events = streams_.events;
  const bool needs_pass = events.polls_break_captures();
  const bool capture = (needs_pass || streams_.may_be_capturing()) && captures_.under_way();
  const std::optional<StreamPass> pass =
      needs_pass ? driver_.gate().to_poll(driver_.backend, driver_.place()) : std::nullopt;
  if (needs_pass && (capture || !pass)) return false;
  int checked = -1;
  for (StreamState& stream : streams_) {
    if (stream.events_.empty() || stream.capturing_ || stream.announced_captures_ > 0) continue;
    if (std::exchange(checked, stream.device_) != stream.device_)
      driver_.backend.check_context(checked);
    events.poll(stream);
  }
  return true;
}

Epoch Fences::passed_by_known(const StreamState* taker) {
  if (!streams_.discover()) return 0;
  Epoch passed = streams_.epoch() - 1;
  for (const StreamState& stream : streams_) {
    if (&stream != taker) passed = std::min(passed, stream.reached());
  }
  return passed;
}

Epoch Fences::safe(const StreamState* taker) {
  Epoch safe = passed_by_known(taker);
  if (streams_.has_strangers()) {
    safe = std::min(safe, std::max(waited_for_, streams_.before_strangers_));
  }
  if (awaiting_device_ > 0) safe = std::min(safe, waited_for_);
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
  if (is_passive || captures_.under_way() || !streams_.discover()) return false;
  const std::optional<StreamPass> pass = driver_.gate().to_ask();
  if (!pass) return false;
  for (StreamState& stream : streams_) {
    if (stream.host_) continue;
    if (stream.durable_ || &stream == caller) {
      streams_.refresh(stream);
      if (stream.unusable_ || !driver_.backend.is_idle(*pass, stream.device_, stream.handle_))
        return false;
    } else if (!stream.events_.empty()) {
      return false;
    }
  }
  return true;
}

void Fences::wait(Epoch epoch, const StreamState* taker) {
  while (poll() && !captures_.under_way()) {
    const auto behind = std::ranges::find_if(streams_, [&](const StreamState& it) {
      return &it != taker && !it.events_.empty() && it.reached() < epoch;
    });
    if (behind == streams_.end()) return;
    // No event is destroyed before the cache is. If another thread reuses this one meanwhile, the
    // wait may end early or late, and the next poll finds out.
    const int device = behind->device_;
    const Event event = behind->events_.front().event;
    const std::optional<WaitPass> pass = captures_.to_wait();
    if (!pass) return;
    driver_.transact([&] { driver_.backend.wait(*pass, device, event); });
  }
}

void Fences::wait_at_most(Epoch epoch, Nanos timeout) {
  const Nanos deadline = driver_.backend.now() + timeout;
  Nanos nap = 20us;
  for (poll();
       passed_by_known() < epoch && driver_.backend.now() < deadline && !captures_.under_way();
       poll()) {
    driver_.transact([&] { driver_.backend.sleep(nap); });
    nap = std::min<Nanos>(nap * 2, 1ms);
  }
}

void Fences::fence_and_wait(const StreamState* taker) {
  const Epoch current = streams_.epoch();
  fence(current);
  wait(current, taker);
}

// One that was last seen capturing keeps the blocks that it holds back, as the capture may go on.
bool Fences::is_unreachable(const StreamState& stream) const {
  return !stream.durable_ && (!stream.capture_unresolved_ ||
                              driver_.gate().sight_of(stream.name()) == Gate::Sight::kNone);
}

bool Fences::wait_for_device() {
  const Epoch covered = streams_.epoch();
  std::set<int> devices{driver_.current()};
  for (const StreamState& it : streams_) {
    if (!driver_.index && !it.host_) devices.insert(it.device_);
  }
  for (const int device : devices) {
    if (!wait_for(device)) return false;
  }
  raise_to(waited_for_, covered);
  return true;
}

bool Fences::wait_for(int device) {
  streams_.discover();
  const Epoch covered = streams_.epoch();
  streams_.close_epoch();
  Backend& backend = driver_.backend;
  if (!driver_.transact([&] { return backend.gate()->wait_for_device(backend, device); }))
    return false;

  for (StreamState& it : streams_) {
    if (it.device_ != device || it.owed_from_ > covered || !is_unreachable(it)) continue;
    it.owed_from_ = it.owed_until_ > covered ? covered + 1 : kNoEpoch;
    if (it.destroyed_) it.fenced_ = false;
  }
  return true;
}

void Fences::synchronize(const DevicePass& pass, std::uint64_t peers) {
  for (const StreamState& it : streams_) peers |= std::uint64_t{1} << it.device_;
  for (; peers != 0; peers &= peers - 1) {
    driver_.transact([&] { driver_.backend.synchronize(pass, std::countr_zero(peers)); });
  }
}

void Fences::wait_for_destroyed() {
  std::set<int> devices;
  for (const StreamState& it : streams_) {
    if (it.owes_event() && is_unreachable(it)) devices.insert(it.device_);
  }
  for (const int device : devices) wait_for(device);
}

}  // namespace tally
