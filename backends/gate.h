// The gate: the one object that knows of every graph capture in the process, and that lets through
// the driver calls which can wait for a device or break a capture. The back end takes a *pass* for
// each such call, and only the gate makes passes, so a call that goes around it does not compile.
//
// A capture becomes known in one of two ways. The program *announces* it, and the announcement
// returns only when the passes that are out have come back. Or it is *seen*: a call names a stream
// that is capturing, or the gate asks the streams that it watches.
//
// Lock: its own, which comes after every other. Only quick stream calls are made under it.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "backends/types.h"
#include "base/device.h"
#include "base/device_locks.h"
#include "base/mutex.h"
#include "base/nanos.h"

namespace tally {

class Backend;
class Gate;

/// Keeps announced captures from beginning for as long as it lives.
class Pass {
 public:
  Pass(Pass&& other) noexcept : gate_(other.gate_), count_(std::exchange(other.count_, nullptr)) {}
  inline ~Pass();

 protected:
  Pass() = default;
  Pass(Gate& gate, std::atomic<int>& count) : gate_(&gate), count_(&count) { ++count; }

 private:
  Gate* gate_ = nullptr;
  std::atomic<int>* count_ = nullptr;
};

/// For asking a stream for its id, or whether it is idle. Both break a capture of that stream.
class StreamPass : public Pass {
  friend class Gate;
  using Pass::Pass;
  StreamPass() = default;
};

/// For a call that may block for as long as any work on the device runs, such as cudaFree. A
/// capture that nobody knows of survives it.
class WaitPass : public Pass {
  friend class Gate;

 protected:
  WaitPass(Gate& gate, std::atomic<int>& count) : Pass(gate, count) {}
};

/// For a call that breaks every capture on the device, such as cudaDeviceSynchronize.
class DevicePass : public WaitPass {
  friend class Gate;
  using WaitPass::WaitPass;
};

/// A stream, the same for every allocator in the process.
struct StreamName {
  int device = 0;
  Stream handle = Stream::kDefault;
  std::thread::id thread;  ///< Only for a per-thread stream.

  auto operator<=>(const StreamName&) const = default;
};

/// Expires when a graph can run no more.
using GraphLife = std::weak_ptr<const void>;

/// A graph that is being captured, or has been.
struct Graph {
  int device = 0;
  std::uint64_t number = 0;   ///< Counts the device's graphs, from 1.
  std::uint64_t capture = 0;  ///< The driver's id. 0 if it was announced.
  /// Its own, and those of the graphs that it may be a part of.
  std::vector<GraphLife> lives;
  bool immortal = false;  ///< The driver cannot say when it ends.

  bool alive() const;
};

class Gate {
 public:
  /// For pinned memory, which belongs to no one device.
  static constexpr int kAnyDevice = kMostDevices;

  /// The gate that all back ends of a vendor's driver share.
  static std::shared_ptr<Gate> of_process(DeviceType vendor);

  // ---- Passes. `backend` is the caller's, through which the gate asks the driver. ----

  /// Nothing if a capture is found on the device.
  std::optional<WaitPass> to_wait(Backend& backend, int device);
  /// Nothing if a capture is found, or one that was seen is not known to have ended.
  std::optional<DevicePass> to_stop(Backend& backend, int device);
  /// The same for a call that the program knows to synchronize the device. No thread makes one in
  /// the middle of its own capture, so those that the calling thread has allocated for have ended.
  std::optional<DevicePass> to_stop_on_request(Backend& backend, int device);
  /// Nothing while any capture is announced, as any stream may join it. A stream that the caller
  /// has named is refused only if the capture is announced on that one.
  std::optional<StreamPass> to_ask(std::optional<Stream> named = {});
  /// For querying events, on a driver where that can break a capture. Nothing if the device has
  /// one.
  std::optional<StreamPass> to_poll(Backend& backend, int device);
  /// For the stream that the calling thread is about to queue work on. No other thread can begin to
  /// capture that one meanwhile.
  static StreamPass to_ask_own() { return {}; }

  /// Waits for all the work on a device in the way that cudaFree does. False if there is a capture.
  bool wait_for_device(Backend& backend, int device) TALLY_EXCLUDES(device_lock, mapping_lock);

  // ---- Captures. ----

  enum class Look : std::uint8_t {
    kKnown,      ///< At the captures that are announced or have been seen.
    kEverywhere  ///< Also asks each watched stream.
  };
  bool capturing(Backend& backend, int device, Look look);
  /// False if none is known. Takes no lock, and may be out of date if true.
  bool has_signs(int device) const { return of(device).signs > 0; }

  /// For streams that are never destroyed, and so can be asked at any time. Calls are counted.
  void watch(const StreamName& stream);
  void unwatch(const StreamName& stream) noexcept;

  /// What the driver has just said of a stream.
  void see_capturing(Backend& backend, const StreamName& stream);
  void see_not_capturing(const StreamName& stream) noexcept;
  enum class Sight : std::uint8_t { kNone, kAssumedOver, kCapturing };
  Sight sight_of(const StreamName& stream);
  /// Stops waiting for word of the seen streams that cannot be asked.
  void assume_unwatched_ended(int device);

  enum class Ticket : std::uint64_t {};
  /// Comes before the capture begins, and wait_for_passes() must follow. If the capture `may_fail`
  /// without a word, it also ends once its stream shows that.
  Ticket announce(const StreamName& stream, GraphLife life, bool may_fail);
  void wait_for_passes(int device) TALLY_EXCLUDES(device_lock, mapping_lock);
  void withdraw(Ticket ticket) noexcept;
  bool is_announced(Ticket ticket);

  // ---- Graphs. ----

  const std::atomic<std::uint64_t>& graphs_so_far(int device) const { return of(device).graphs; }
  /// The number of the newest graph that is alive, or 0.
  std::uint64_t newest_graph(int device);
  /// The graph that a stream is being captured into, for a capture that was not announced.
  Graph graph_of(Backend& backend, const StreamName& stream);

 private:
  friend class Pass;

  struct alignas(64) Counts {
    std::atomic<int> passes = 0;
    std::atomic<int> signs = 0;  // announcements, and streams that are seen capturing
    std::atomic<std::uint64_t> graphs = 0;
  };
  struct Seen {
    Nanos at{};
    std::thread::id capturer;  // the last to allocate for it
    bool assumed_over = false;
    std::optional<GraphLife> graph;  // unless it may only have joined an announced capture
  };
  struct Announcement {
    Ticket ticket{};
    StreamName stream;
    GraphLife life;
    std::thread::id thread;
    bool may_fail = false;
    bool begun = false;
  };

  Counts& of(int device) { return counts_.at(static_cast<std::size_t>(device)); }
  const Counts& of(int device) const { return counts_.at(static_cast<std::size_t>(device)); }
  void count_sign(int device, int change);
  void ask(Backend& backend, const StreamName& stream) TALLY_REQUIRES(mutex_);
  void note_capturing(Backend& backend, const StreamName& stream) TALLY_REQUIRES(mutex_);
  void note_not_capturing(const StreamName& stream) noexcept TALLY_REQUIRES(mutex_);
  /// A capture has ended for certain once its graph is gone.
  void forget_dead_captures() TALLY_REQUIRES(mutex_);
  void assume_over(const StreamName& stream, Seen& seen) TALLY_REQUIRES(mutex_);
  bool any_announced(int device) const TALLY_REQUIRES(mutex_);
  const Graph& find_graph(Backend& backend, const StreamName& stream, bool renumber)
      TALLY_REQUIRES(mutex_);
  Graph tie_to_capture(Backend& backend, const StreamName& stream, std::uint64_t capture)
      TALLY_REQUIRES(mutex_);
  const Graph& add_graph(Graph graph) TALLY_REQUIRES(mutex_);

  std::array<Counts, kAnyDevice + 1> counts_;
  alignas(64) std::atomic<int> stream_passes_ = 0;
  std::atomic<int> announced_ = 0;

  Mutex mutex_;
  std::map<StreamName, int> watched_ TALLY_GUARDED_BY(mutex_);
  std::map<StreamName, Seen> seen_ TALLY_GUARDED_BY(mutex_);
  std::vector<Announcement> announcements_ TALLY_GUARDED_BY(mutex_);
  std::uint64_t tickets_ TALLY_GUARDED_BY(mutex_) = 0;
  std::vector<Graph> graphs_ TALLY_GUARDED_BY(mutex_);  // oldest first

  const std::shared_ptr<char> forever_ = std::make_shared<char>();

  // The threads that had passes do not exist in a child.
  ForkGuard::Entry in_child_{[this] {
    for (Counts& it : counts_) it.passes = 0;
    stream_passes_ = 0;
  }};
};

inline Pass::~Pass() {
  if (count_ != nullptr && --*count_ == 0 && gate_->announced_ > 0) count_->notify_all();
}

}  // namespace tally
