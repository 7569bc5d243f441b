// Knows which streams' work has ended, so that freed memory can change hands.
//
// Epochs
// ------
// A free is stamped with the current epoch. Closing the epoch puts a marker (an event) behind the
// work of every stream that needs one, so one fence covers a batch of frees. A stream has *passed*
// an epoch when its markers up to that epoch have completed, and an epoch is *safe* when all known
// streams have passed it. Only then may memory stamped with it be unmapped. It may go to another
// stream as soon as all but that stream have passed: the taker's own work is in order anyway.
//
// A *fenced* stream cannot die, so it is marked only when somebody needs the answer. Any other may
// be gone by then, so it is marked at each free, and never named again unless a caller presents it.
// When that marker cannot be recorded, in a capture or after a driver failure, the stream is in
// *debt* from that epoch until it is next seen. The same goes for a free whose caller cannot say
// that the stream still exists. A stream that may never be seen again has its debt covered by an
// event or a wait for the whole device.
//
// Where the driver has no stream ids, one *anonymous* timeline stands for every stream that has had
// its handle. Nothing orders those, so each of its markers has to be seen to complete, and unless
// it is durable even its own blocks wait for theirs, and for a fence.
//
// Lock: the device's. Stream and event calls are quick, and are made under it; waits are not.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <tuple>
#include <vector>

#include "allocator/free_index.h"
#include "allocator/request.h"
#include "allocator/unlocked.h"
#include "backends/backend.h"

namespace tally {

inline constexpr Epoch kNoEpoch = std::numeric_limits<Epoch>::max();

/// One stream, as one device's cache knows it.
struct Timeline {
  struct Marker {
    Epoch first = 0;  ///< It stands behind the work of these epochs.
    Epoch last = 0;
    Event event{};
  };

  int users = 0;  ///< Blocks, uses, pools and calls in progress that point here.
  Epoch last_free = 0;
  bool fenced = false;
  bool durable = false;        ///< It cannot die, so it may be asked at any time.
  bool dead = false;           ///< Its handle is unknown to the driver, or another stream's.
  bool unusable = false;       ///< When last seen it was capturing, or the driver would not say.
  bool capturing = false;      ///< When last seen.
  std::uint16_t captures = 0;  ///< Counts those that it has been seen in.
  /// Like `capturing`, but it is cleared only by evidence, and not by the passing of time.
  bool capture_unresolved = false;
  int announced_captures = 0;
  Nanos seen_capturing{};

  Stream handle = Stream::kDefault;
  int device = 0;
  StreamKind kind = StreamKind::kDefault;
  std::optional<std::uint64_t> id;
  bool anonymous = false;
  std::thread::id thread;  ///< That presented it first.

  std::deque<Marker> markers;  ///< Unfinished, oldest first.
  Epoch marked = 0;            ///< The last epoch that a marker covers.
  Epoch done = 0;              ///< Fenced streams only: the last epoch passed.
  Epoch durable_since = kNoEpoch;
  Epoch debt = kNoEpoch;
  Epoch latest_debt = 0;         ///< The last epoch that the debt is for.
  bool debt_is_its_own = false;  ///< The debt is for a block known to be this very stream's.
  bool may_be_gone = false;      ///< A block of its own has been freed with no word that it exists.
  int blocks_in_debt = 0;  ///< At most this many of its blocks are pending for the debt alone.

  Lanes lanes{this, nullptr};

  /// A default stream is never captured itself. It only stands in for a stream that is not known.
  bool in_capture() const {
    return kind != StreamKind::kDefault && (capturing || announced_captures > 0);
  }
  /// Whether another stream may take its place unnoticed.
  bool changeable() const { return anonymous && !durable; }
  /// Then it cannot reuse its block at once, unless that has only been used in the present capture.
  bool has_to_pass_its_own(const Range& block) const {
    const bool only_in_graph =
        capturing && block.lane->pool != nullptr && block.capture == captures;
    return changeable() && !only_in_graph;
  }
};

class StreamClock {
 public:
  /// `device` is absent for pinned memory, whose streams are on any device and never fenced.
  StreamClock(Backend& backend, std::optional<int> device, bool durable_streams);
  StreamClock(const StreamClock&) = delete;
  StreamClock& operator=(const StreamClock&) = delete;
  ~StreamClock();

  Epoch epoch() const { return epoch_; }

  /// The default stream; for pinned memory, a stream that never has work.
  Timeline& home() { return timelines_.front(); }
  std::list<Timeline>& timelines() { return timelines_; }

  /// Identifies a stream that is alive now, and pays its debt. If the driver fails, the stream is
  /// unusable; `strict` turns that into an exception.
  Timeline& present(int device, Stream handle, bool strict, Lifetime lifetime = Lifetime::kUnknown);

  /// The stream that was presented last, if it has this handle, and if presenting it again would
  /// change nothing as long as it is unchanged(). Null otherwise.
  Timeline* recent(Stream handle, Lifetime lifetime) const {
    const bool settled = recent_ != nullptr && recent_->handle == handle && !recent_->unusable &&
                         recent_->debt == kNoEpoch && !may_be_capturing() &&
                         (recent_->durable || lifetime != Lifetime::kDurable);
    return settled ? recent_ : nullptr;
  }
  /// Whether the driver says that the handle is still this stream's, and that it is not capturing.
  bool unchanged(const Timeline& stream) const noexcept;

  /// Looks again at a stream that the caller knows to be alive. False if there is no answer.
  bool refresh(Timeline& stream);

  /// Puts a marker for this epoch on a stream just presented or refreshed, or notes a debt. A
  /// fenced stream's marker vouches for the whole epoch, so tick() must follow before another free.
  void mark(Timeline& stream);

  /// In place of mark(), for a stream whose handle must not be used.
  void mark_later(Timeline& stream) const;

  /// Covers the debts of destroyed streams with a marker for the whole device, if the driver has
  /// one and there is no sign of a capture.
  void mark_destroyed();
  /// If a stream that may be gone is in debt, and there is no sign of a capture, blocks without the
  /// lock until the whole device has done the work that it has now.
  void wait_for_destroyed(Lock& lock);

  /// Closes the epoch without marking anything.
  void tick() { ++epoch_; }

  /// Sees to it that `epoch` is closed and that markers cover it. False if a stream was capturing
  /// or the driver failed, in which case a later call goes on.
  bool fence(Epoch epoch);

  /// Notes the markers that have completed. Throws if the driver fails.
  void poll();

  /// The last epoch that all streams but `taker` have passed.
  Epoch safe(const Timeline* taker = nullptr) const;
  bool passed(const Timeline& stream, Epoch epoch) const;
  /// The last epoch that all fenced streams have passed.
  Epoch passed_by_fenced() const;

  /// Blocks, without the lock, until the markers up to `epoch` on all but `taker` have completed.
  void wait(Lock& lock, Epoch epoch, const Timeline* taker = nullptr);
  /// The same for all streams, giving up after `patience`.
  void wait_at_most(Lock& lock, Epoch epoch, Nanos patience);

  /// Fences the present epoch, and waits for that.
  void wait_for_present(Lock& lock, const Timeline* taker = nullptr);

  /// Whether no stream is known to have work. `caller`, if any, is alive and is asked too.
  bool all_idle(Timeline* caller);

  void announce_capture(Timeline& stream);
  void withdraw_capture(Timeline& stream);

  /// An announcement that needs no withdrawal, for a caller that never speaks of a capture that has
  /// failed. It lapses once the stream tells the rest. Pass home() if the stream is not known.
  void expect_capture(Timeline& stream);
  /// This thread's captures are over.
  void end_expectations();

  /// False if there is no sign of a capture. Asks nobody.
  bool may_be_capturing() const { return capture_signs_ > 0; }
  /// Whether a capture is announced, or one that was seen is not known to have ended.
  bool capture_seen() { return capture_signs_ > 0 && review_captures(); }
  /// The same, after asking every fenced stream.
  bool capture_found();
  /// Presumes that the captures of streams that cannot be asked have ended.
  void drop_doubts();

  /// Drops a stream that has no users, markers, debt or free ranges.
  void forget(std::list<Timeline>::iterator stream);

 private:
  // Special handles name a different stream on each device, and perhaps in each thread.
  using Key = std::tuple<Stream, int, std::thread::id>;

  struct Expectation {
    Timeline* stream = nullptr;
    std::thread::id thread;
    Nanos since{};
  };

  static Key key_of(Stream handle, StreamKind kind, int device, std::thread::id thread);
  static bool out_of_reach(const Timeline& stream);
  static Epoch reached(const Timeline& stream);

  Timeline& add(const Key& key, int device, StreamKind kind);
  void observe(Timeline& stream, StreamInfo info);
  void make_durable(Timeline& stream);
  void bury(Timeline& stream);
  void note_failure(Timeline& stream, const std::exception& error);
  bool is_host(const Timeline& stream) { return !device_ && &stream == &home(); }
  bool may_touch_whole_device();
  Event spare_event(int device);
  void set_capturing(Timeline& stream, bool capturing);
  void drop_announcement(Timeline& stream);
  void forget_forks();
  bool lapsed(const Expectation& expectation);
  bool review_captures();
  bool record(Timeline& stream, Epoch first, Epoch last);
  bool may_poll() const;
  void poll(Timeline& stream);

  Epoch epoch_ = 1;
  int capture_signs_ = 0;       // announcements, and streams last seen capturing
  Timeline* recent_ = nullptr;  // a created stream, presented for this device
  Backend& backend_;
  const std::optional<int> device_;
  const bool durable_streams_;
  std::list<Timeline> timelines_;
  std::vector<Expectation> expectations_;
  std::map<Key, Timeline*> by_handle_;  // the latest stream with each handle
  std::map<int, std::vector<Event>> spare_events_;
};

}  // namespace tally
