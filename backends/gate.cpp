#include "backends/gate.h"

#include <algorithm>
#include <ranges>

#include "backends/backend.h"
#include "base/attempt.h"

namespace tally {
namespace {

/// A stream that may have been destroyed cannot be asked whether its capture has ended, so after
/// this long it is assumed to have. to_stop() does not rely on that.
constexpr Nanos kCaptureTimeout = std::chrono::seconds(5);

bool is_on(const StreamName& stream, int device) {
  return device == Gate::kAnyDevice || stream.device == device;
}

void wait_for_zero(const std::atomic<int>& count) {
  for (int now = count; now != 0; now = count) count.wait(now);
}

}  // namespace

bool Graph::alive() const {
  return !std::ranges::all_of(lives, &GraphLife::expired);
}

std::shared_ptr<Gate> Gate::of_process(DeviceType vendor) {
  struct Gates {
    Mutex mutex;
    std::array<std::weak_ptr<Gate>, kDeviceTypes> by_vendor;
  };
  static auto* const gates = new Gates;
  const MutexLock lock(gates->mutex);
  std::weak_ptr<Gate>& known = gates->by_vendor.at(static_cast<std::size_t>(vendor));
  std::shared_ptr<Gate> gate = known.lock();
  if (gate == nullptr) known = gate = std::make_shared<Gate>();
  return gate;
}

// A pass is counted before the gate looks for captures, and an announcement before it looks for
// passes. So at least one of the two finds the other.
std::optional<WaitPass> Gate::to_wait(Backend& backend, int device) {
  WaitPass pass(*this, of(device).passes);
  if (capturing(backend, device, Look::kEverywhere)) return {};
  return pass;
}

std::optional<DevicePass> Gate::to_stop(Backend& backend, int device) {
  DevicePass pass(*this, of(device).passes);
  if (capturing(backend, device, Look::kEverywhere)) return {};
  const MutexLock lock(mutex_);
  if (std::ranges::any_of(seen_, [&](const auto& it) { return is_on(it.first, device); })) {
    return {};
  }
  return pass;
}

std::optional<DevicePass> Gate::to_stop_on_request(Backend& backend, int device) {
  if (announced_ == 0) {
    const MutexLock lock(mutex_);
    for (auto next = seen_.begin(); next != seen_.end();) {
      const auto& [stream, seen] = *next++;
      if (seen.capturer == std::this_thread::get_id() && is_on(stream, device) &&
          !watched_.contains(stream)) {
        note_not_capturing(StreamName(stream));
      }
    }
  }
  return to_stop(backend, device);
}

std::optional<StreamPass> Gate::to_ask(std::optional<Stream> named) {
  StreamPass pass(*this, stream_passes_);
  if (announced_ == 0) return pass;
  const MutexLock lock(mutex_);
  // The default stream stands for one that the announcement could not name.
  const bool at_risk = std::ranges::any_of(announcements_, [&](const Announcement& it) {
    return !named || it.stream.handle == *named || it.stream.handle == Stream::kDefault;
  });
  if (at_risk) return {};
  return pass;
}

std::optional<StreamPass> Gate::to_poll(Backend& backend, int device) {
  StreamPass pass(*this, stream_passes_);
  if (capturing(backend, device, Look::kKnown)) return {};
  return pass;
}

bool Gate::wait_for_device(Backend& backend, int device) {
  const std::optional<WaitPass> waiting = to_wait(backend, device);
  if (!waiting) return false;
  if (backend.wait_like_free(*waiting, device)) return true;
  // The device is full. Freeing pinned memory waits in the same way.
  if (Address decoy = 0; attempt([&] { decoy = backend.allocate_pinned(device, 1); })) {
    const auto give_back = [&] { backend.free_pinned(*waiting, device, decoy); };
    if (!attempt(give_back)) give_back();
    return true;
  }
  const std::optional<DevicePass> stopping = to_stop(backend, device);
  if (stopping) backend.synchronize(*stopping, device);
  return stopping.has_value();
}

bool Gate::capturing(Backend& backend, int device, Look look) {
  if (look == Look::kKnown && of(device).signs == 0) return false;
  const MutexLock lock(mutex_);
  // An answer may end an announcement, which changes the list.
  for (std::size_t i = announcements_.size(); i > 0; i = std::min(i - 1, announcements_.size())) {
    const Announcement& it = announcements_[i - 1];
    if (it.may_fail && is_on(it.stream, device) && watched_.contains(it.stream)) {
      ask(backend, StreamName(it.stream));
    }
  }
  if (any_announced(device)) return true;
  forget_dead_captures();
  for (auto next = seen_.begin(); next != seen_.end();) {
    auto& [stream, seen] = *next++;
    if (!is_on(stream, device)) continue;
    if (watched_.contains(stream)) {
      ask(backend, StreamName(stream));
    } else if (backend.now() - seen.at > kCaptureTimeout) {
      assume_over(stream, seen);
    }
  }
  if (look == Look::kEverywhere && of(device).signs == 0) {
    for (const auto& [stream, watchers] : watched_) {
      if (is_on(stream, device)) ask(backend, stream);
    }
  }
  return of(device).signs > 0;
}

void Gate::count_sign(int device, int change) {
  of(device).signs += change;
  of(kAnyDevice).signs += change;
}

void Gate::ask(Backend& backend, const StreamName& stream) {
  attempt([&]() TALLY_REQUIRES(mutex_) {
    backend.check_context(stream.device);
    if (backend.is_capturing(stream.device, stream.handle)) return note_capturing(backend, stream);
    note_not_capturing(stream);
  });
}

void Gate::watch(const StreamName& stream) {
  const MutexLock lock(mutex_);
  ++watched_[stream];
}

void Gate::unwatch(const StreamName& stream) noexcept {
  const MutexLock lock(mutex_);
  const auto found = watched_.find(stream);
  if (--found->second == 0) watched_.erase(found);
}

void Gate::see_capturing(Backend& backend, const StreamName& stream) {
  const MutexLock lock(mutex_);
  note_capturing(backend, stream);
}

void Gate::see_not_capturing(const StreamName& stream) noexcept {
  const MutexLock lock(mutex_);
  note_not_capturing(stream);
}

void Gate::note_capturing(Backend& backend, const StreamName& stream) {
  const auto [entry, added] = seen_.try_emplace(stream);
  const bool is_news = added || entry->second.assumed_over;
  entry->second.at = backend.now();

  entry->second.assumed_over = false;
  if (is_news) count_sign(stream.device, 1);
  for (Announcement& it : announcements_) {
    // One that could not name its stream means the first that its thread finds capturing.
    const bool is_unnamed =
        it.stream == StreamName{stream.device} && it.thread == std::this_thread::get_id();
    if (is_unnamed && stream.handle != Stream::kDefault) it.stream = stream;
    it.begun |= it.stream == stream && stream.handle != Stream::kDefault;
  }
  // A default stream only shows that some other one is capturing.
  if (stream.handle != Stream::kDefault && !any_announced(stream.device)) {
    find_graph(backend, stream, is_news);
  }
}

// The announcing thread makes no other call before it begins the capture. So if that thread is
// calling now and the stream is not capturing, the capture has failed.
void Gate::note_not_capturing(const StreamName& stream) noexcept {
  if (const auto found = seen_.find(stream); found != seen_.end()) {
    if (!found->second.assumed_over) count_sign(stream.device, -1);
    seen_.erase(found);
  }
  if (stream.handle == Stream::kDefault) return;
  std::erase_if(announcements_, [&](const Announcement& it) {
    const bool over =
        it.may_fail && it.stream == stream && (it.begun || it.thread == std::this_thread::get_id());
    if (over) {
      count_sign(stream.device, -1);
      --announced_;
    }
    return over;
  });
}

Gate::Sight Gate::sight_of(const StreamName& stream) {
  const MutexLock lock(mutex_);
  forget_dead_captures();
  const auto found = seen_.find(stream);
  if (found == seen_.end()) return Sight::kNone;
  return found->second.assumed_over ? Sight::kAssumedOver : Sight::kCapturing;
}

void Gate::forget_dead_captures() {
  for (auto next = seen_.begin(); next != seen_.end();) {
    const auto& [stream, seen] = *next++;
    if (seen.graph && seen.graph->expired()) note_not_capturing(StreamName(stream));
  }
}

void Gate::assume_over(const StreamName& stream, Seen& seen) {
  if (!std::exchange(seen.assumed_over, true)) count_sign(stream.device, -1);
}

void Gate::assume_unwatched_ended(int device) {
  const MutexLock lock(mutex_);
  for (auto& [stream, seen] : seen_) {
    if (is_on(stream, device) && !watched_.contains(stream)) assume_over(stream, seen);
  }
}

bool Gate::any_announced(int device) const {
  return std::ranges::any_of(announcements_,
                             [&](const Announcement& it) { return is_on(it.stream, device); });
}

Gate::Ticket Gate::announce(const StreamName& stream, GraphLife life, bool may_fail) {
  const MutexLock lock(mutex_);
  add_graph({.device = stream.device, .lives = {life}});
  announcements_.push_back(
      {Ticket{++tickets_}, stream, std::move(life), std::this_thread::get_id(), may_fail});
  count_sign(stream.device, 1);
  ++announced_;
  return announcements_.back().ticket;
}

void Gate::wait_for_passes(int device) {
  wait_for_zero(of(device).passes);
  wait_for_zero(of(kAnyDevice).passes);
  wait_for_zero(stream_passes_);
}

// Other streams join a capture by waiting for its events, and have all left it when it ends. Those
// that cannot be asked are taken to be such streams, unless they have a graph of their own.
void Gate::withdraw(Ticket ticket) noexcept {
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(announcements_, ticket, &Announcement::ticket);
  if (found == announcements_.end()) return;
  const int device = found->stream.device;
  announcements_.erase(found);
  count_sign(device, -1);
  --announced_;
  if (any_announced(device)) return;
  for (auto next = seen_.begin(); next != seen_.end();) {
    const auto& [stream, seen] = *next++;
    if (stream.device == device && !watched_.contains(stream) && !seen.graph) {
      note_not_capturing(StreamName(stream));
    }
  }
}

bool Gate::is_announced(Ticket ticket) {
  const MutexLock lock(mutex_);
  return std::ranges::count(announcements_, ticket, &Announcement::ticket) > 0;
}

std::uint64_t Gate::newest_graph(int device) {
  const MutexLock lock(mutex_);
  for (const Graph& it : graphs_ | std::views::reverse) {
    if (it.device == device && it.alive()) return it.number;
  }
  return 0;
}

Graph Gate::graph_of(Backend& backend, const StreamName& stream) {
  const MutexLock lock(mutex_);
  if (const auto seen = seen_.find(stream); seen != seen_.end()) {
    seen->second.capturer = std::this_thread::get_id();
  }
  return find_graph(backend, stream, false);
}

const Graph& Gate::find_graph(Backend& backend, const StreamName& stream, bool renumber) {
  std::uint64_t capture = 0;
  attempt([&] { capture = backend.capture_id(stream.device, stream.handle); });
  // Without an id, a stream's present capture cannot be told from its earlier ones.
  if (capture == 0) capture = ~static_cast<std::uint64_t>(stream.handle);
  const auto known = std::ranges::find_if(graphs_, [&](const Graph& it) {
    return it.device == stream.device && it.capture == capture;
  });
  const Graph& graph = known == graphs_.end() ? add_graph(tie_to_capture(backend, stream, capture))
                       : renumber             ? add_graph(*known)
                                              : *known;
  if (const auto seen = seen_.find(stream); seen != seen_.end())
    seen->second.graph = graph.lives.front();
  return graph;
}

// A capture that begins inside another may be of a part of that one's graph, such as the body of a
// conditional node. The driver need not keep the part's own graph object for as long as it runs.
Graph Gate::tie_to_capture(Backend& backend, const StreamName& stream, std::uint64_t capture) {
  const auto token = std::make_shared<char>();
  Graph graph{.device = stream.device, .capture = capture, .lives = {token}, .immortal = true};
  for (const Announcement& it : announcements_) {
    if (it.stream.device == stream.device) graph.lives.push_back(it.life);
  }
  for (const auto& [other, seen] : seen_) {
    if (other != stream && other.device == stream.device && seen.graph && !seen.assumed_over)
      graph.lives.push_back(*seen.graph);
  }
  attempt([&] { graph.immortal = !backend.tie_to_graph(stream.device, stream.handle, token); });
  if (graph.immortal) graph.lives.front() = forever_;
  return graph;
}

const Graph& Gate::add_graph(Graph graph) {
  graphs_.reserve(graphs_.size() + 1);
  std::erase_if(graphs_, [&](const Graph& it) {
    const bool outdone =
        it.device == graph.device &&
        (it.immortal ? graph.immortal : it.capture != 0 && it.capture == graph.capture);
    return outdone || !it.alive();
  });
  graph.number = ++of(graph.device).graphs;
  ++of(kAnyDevice).graphs;
  return graphs_.emplace_back(std::move(graph));
}

}  // namespace tally
