// One stream, as one device's cache knows it. Only the classes in this folder change it.
//
// A *durable* stream is never destroyed, so the driver may be asked about it at any time. Fences
// cover the durable streams of the cache's own device: those are *fenced*.
//
// A *bystander* is a durable stream that the framework hands out (see stream_directory.h) and that
// no call has named. It is fenced all the same.
//
// Pinned memory is written outside any stream, so its blocks belong to *the host*: a state that
// stands for no stream and never has work. The streams of any GPU are only users of those blocks.
//
// Any other stream may be destroyed without notice. Its handle is used only while a caller vouches
// for it, so an event is recorded on it at each free. If that is not possible (it is capturing, the
// driver fails, or the caller cannot vouch for it), the stream *owes* the event until it is next
// seen. A wait for the whole device stands in for one that can never be recorded.
//
// Where the driver has no stream ids, a state is *anonymous*: it stands for every stream that has
// had its handle. Those streams are not ordered, so each of its events is checked on its own.
// Unless it is durable, even its own blocks wait for their event and for a fence.
//
// Lock: the device lock.
#pragma once

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <thread>

#include "allocator/heap/free_index.h"
#include "backends/backend.h"

namespace tally {

class StreamState {
 public:
  Stream handle() const { return handle_; }
  StreamKind kind() const { return kind_; }
  StreamName name() const {
    return {device_, handle_, kind_ == StreamKind::kPerThread ? thread_ : std::thread::id()};
  }
  bool is_host() const { return host_; }
  bool fenced() const { return fenced_; }
  /// Whether all the work that it had in `epoch` was seen to have ended, at the last poll.
  bool has_passed(Epoch epoch) const { return !owes_event() && reached() >= epoch; }
  Epoch last_free() const { return last_free_; }
  /// Whether it may be destroyed and may still have blocks. Only other streams could reuse those.
  bool may_have_orphans() const { return may_be_destroyed_ && references_ > 0; }

  /// What the driver said when it was last asked. A default stream counts as capturing while
  /// another stream's capture forbids its use.
  bool capturing() const { return capturing_; }
  /// Whether the driver said that this very stream is being captured.
  bool captured_itself() const { return capturing_ && kind_ != StreamKind::kDefault; }
  /// Tells its present capture from its earlier ones. 0 if it is not capturing.
  std::uint16_t capture_number() const { return capturing_ ? captures_seen_ : 0; }

  /// Whether one of its own blocks, once freed, must wait for an event before this stream reuses
  /// it. A block that has only been used inside the present capture need not.
  bool must_wait_for_own(const Range& block) const {
    const bool only_in_graph =
        capturing_ && block.free_list->pool != nullptr && block.capture == captures_seen_;
    return may_be_replaced() && !only_in_graph;
  }

  FreeLists& free_lists(Region region = nullptr) {
    if (region == nullptr) return free_lists_;
    return region_lists_.try_emplace(region, this, nullptr, region).first->second;
  }
  /// Destroys its free lists of the regions that have no memory, unless a miss is using them.
  template <typename Predicate>
  void forget_regions(Predicate is_empty) {
    std::erase_if(region_lists_, [&](const auto& it) {
      return is_empty(it.first) && !std::ranges::any_of(it.second, &FreeList::misses);
    });
  }
  /// Visits its free lists outside the pools, until `holds` is true of one.
  template <typename Predicate>
  bool any_free_list(Predicate holds) const {
    const auto in = [&](const FreeLists& lists) { return std::ranges::any_of(lists, holds); };
    return in(free_lists_) ||
           std::ranges::any_of(region_lists_, [&](const auto& it) { return in(it.second); });
  }

  /// Visits at least the free ranges of `least` bytes or more in those.
  template <typename Visit>
  void for_each_free(Bytes least, Visit visit) const {
    any_free_list([&](const FreeList& it) {
      it.index.for_each(least, visit);
      return false;
    });
  }

  /// Blocks, uses, pools and calls in progress each hold a reference, which keeps the state alive.
  void retain() { ++references_; }
  void release() { --references_; }
  /// A reference for one scope, in which the device may be unlocked for a while.
  [[nodiscard]] auto hold() {
    retain();
    return absl::Cleanup([this] { release(); });
  }

 private:
  friend class Captures;
  friend class Fences;
  friend class GraphOrder;
  friend class PendingBlocks;
  friend class StreamEvents;
  friend class StreamTable;
  friend class Streams;

  /// Once it has completed, the stream has done all the work that it had in these epochs.
  struct RecordedEvent {
    Epoch first = 0;
    Epoch last = 0;
    Event event{};
  };

  bool owes_event() const { return owed_from_ != kNoEpoch; }
  /// Whether it is being captured itself, or a capture on it has been announced.
  bool in_capture() const {
    return kind_ != StreamKind::kDefault && (capturing_ || announced_captures_ > 0);
  }
  /// Whether nothing but its free ranges keeps it alive.
  bool unused() const {
    return !durable_ && references_ == 0 && events_.empty() && !owes_event() && !capturing_;
  }
  /// Whether another stream could take over its handle unnoticed.
  bool may_be_replaced() const { return anonymous_ && !durable_; }
  /// A per-thread stream can be named only by its own thread.
  bool belongs_to_other_thread() const {
    return kind_ == StreamKind::kPerThread && thread_ != std::this_thread::get_id();
  }
  /// The last epoch whose events have all completed.
  Epoch reached() const {
    if (fenced_) return done_;
    return events_.empty() ? kNoEpoch : events_.front().first - 1;
  }

  int references_ = 0;
  Epoch last_free_ = 0;

  // Which stream it is.
  Stream handle_ = Stream::kDefault;
  int device_ = 0;
  int named_on_ = 0;  // the device that was given with its handle
  StreamKind kind_ = StreamKind::kDefault;
  bool host_ = false;
  bool fenced_ = false;
  bool durable_ = false;
  bool vouched_for_ = false;  // a framework says that it is durable, so its id is never needed
  bool bystander_ = false;
  bool located_ = false;    // the driver has been asked for its context
  bool destroyed_ = false;  // the driver no longer knows its handle, or has given it to another
  bool anonymous_ = false;
  bool unusable_ = false;  // when last seen it was capturing, or the driver failed
  std::optional<std::uint64_t> id_;
  std::thread::id thread_;  // the first to name it
  Epoch durable_since_ = kNoEpoch;

  // Its captures.
  bool capturing_ = false;           // may be cleared by a timeout
  bool capture_unresolved_ = false;  // like capturing_, but no timeout clears it
  std::uint16_t captures_seen_ = 0;
  int announced_captures_ = 0;

  // How far its work has come.
  std::deque<RecordedEvent> events_;  // not yet seen to complete, oldest first
  Epoch recorded_up_to_ = 0;
  Epoch done_ = 0;  // fenced streams only: the last epoch whose work has ended

  // The event that it owes.
  Epoch owed_from_ = kNoEpoch;
  Epoch owed_until_ = 0;
  bool owes_for_own_block_ = false;  // and not for a block of a later stream with its handle
  bool may_be_destroyed_ = false;    // a block of its own was freed with kNoStream
  int blocks_awaiting_owed_ = 0;     // at most this many are pending for that event alone

  std::map<Region, FreeLists> region_lists_;
  FreeLists free_lists_{this, nullptr};
};

}  // namespace tally
