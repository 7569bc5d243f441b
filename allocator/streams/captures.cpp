#include "allocator/streams/captures.h"

#include <algorithm>

namespace tally {

Captures::~Captures() {
  for (const Announced& it : announced_) driver_.gate().withdraw(it.ticket);
}

void Captures::announce(StreamState& stream, const GraphLife& life, std::optional<PoolName> name) {
  announced_.reserve(announced_.size() + 1);
  const Gate::Ticket ticket = driver_.gate().announce(stream.name(), life, name.has_value());
  announced_.push_back({ticket, &stream, name, std::this_thread::get_id()});
  streams_.count_announcement(stream, 1);
  const int device = stream.name().device;
  driver_.transact([&] { driver_.gate().wait_for_passes(device); });
}

void Captures::withdraw(StreamState& stream) {
  const auto found = std::ranges::find_if(
      announced_, [&](const Announced& it) { return it.stream == &stream && !it.name; });
  if (found == announced_.end()) {
    throw Error(Errc::kInvalidArgument, "no capture was announced on this stream");
  }
  driver_.gate().withdraw(found->ticket);
  follow_gate();
  streams_.refresh(stream);
}

void Captures::withdraw(PoolName name) {
  for (const Announced& it : announced_) {
    // A pool has one scope at a time, which any thread may end.
    if (it.name == name && (name != PoolName{} || it.thread == std::this_thread::get_id())) {
      driver_.gate().withdraw(it.ticket);
    }
  }
  under_way();
}

bool Captures::under_way(Look look) {
  if (look == Look::kEverywhere) streams_.discover();
  const bool found = driver_.gate().capturing(driver_.backend, driver_.place(), look);
  if (streams_.may_be_capturing()) follow_gate();
  // A peer's stream that this cache knows is on another device.
  return found || streams_.may_be_capturing();
}

std::optional<WaitPass> Captures::to_wait() {
  streams_.discover();
  return driver_.gate().to_wait(driver_.backend, driver_.place());
}

std::optional<DevicePass> Captures::to_stop() {
  streams_.discover();
  return driver_.gate().to_stop(driver_.backend, driver_.place());
}

void Captures::follow_gate() {
  std::erase_if(announced_, [this](const Announced& it) {
    if (driver_.gate().is_announced(it.ticket)) return false;
    streams_.count_announcement(*it.stream, -1);
    if (it.stream->durable_) streams_.refresh(*it.stream);
    return true;
  });
  if (!announced_.empty()) return;
  for (StreamState& stream : streams_) {
    if (!stream.capturing_ || driver_.gate().sight_of(stream.name()) == Gate::Sight::kCapturing)
      continue;
    stream.durable_ ? void(streams_.refresh(stream)) : streams_.set_capturing(stream, false);
  }
}

}  // namespace tally
