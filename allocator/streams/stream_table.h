// The streams that one device's cache has met. It turns a handle into a StreamState, notices when a
// handle has passed to a new stream, and stamps each free with the current epoch (see fences.h).
// Lock: the device lock. Its driver calls are quick, and are made under it.
#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <tuple>

#include "allocator/driver/device_driver.h"
#include "allocator/streams/lifetime.h"
#include "allocator/streams/stream_directory.h"
#include "allocator/streams/stream_events.h"
#include "allocator/streams/stream_state.h"

namespace tally {

/// Whether the caller is about to queue work on a stream, or only names it.
enum class Naming : std::uint8_t { kOwn, kOther };

struct Freer {
  StreamState* stream = nullptr;
  bool own_may_be_destroyed = false;  ///< The handle of the block's own stream must not be used.
};

class StreamTable {
 public:
  using Iterator = std::list<StreamState>::iterator;

  StreamTable(DeviceDriver& driver, bool durable_streams);
  ~StreamTable();

  /// Whether another library manages the memory, and expects what PyTorch's allocator does with it.
  const bool steps_aside;
  StreamEvents events;

  /// For pinned memory, the host.
  StreamState& default_stream() { return streams_.front(); }
  /// Whose free lists serve a request on `stream`.
  StreamState& owner_for(StreamState& stream) { return driver_.index ? stream : default_stream(); }
  // The default stream comes first.
  Iterator begin() { return streams_.begin(); }
  Iterator end() { return streams_.end(); }
  std::size_t size() const { return streams_.size(); }
  /// How many of them are no bystanders.
  std::size_t named() const { return streams_.size() - bystanders_; }

  // The framework's streams.
  void set_directory(StreamDirectory* directory);
  /// Those of a device that can reach this one's memory count too.
  void add_peer(int device);
  /// The framework has been given this stream. Its handle is used only under `streams=durable`.
  void meet(Stream handle);
  /// Adds the streams that the framework has made since the last call. False if that has failed.
  bool discover() noexcept;
  /// Whether streams that cannot be asked may use any block. Memory then stays with its stream and
  /// at its address until a wait for the whole device.
  bool has_strangers() const {
    return steps_aside ||
           (directory_ != nullptr && !durable_streams_ && directory_->has_strangers());
  }

  /// Finds or adds the state of a stream that exists at this moment, and records any event that it
  /// owes. `named_on`, if it is not the cache's own, gives meaning to special handles. A failure of
  /// the driver is thrown for kOwn, and otherwise makes the stream unusable for now.
  StreamState& resolve(Stream handle, Naming naming, Lifetime lifetime = Lifetime::kUnknown,
                       std::optional<int> named_on = {});

  /// A short cut to resolve(). Gives the stream, if it was resolved lately and needs nothing done,
  /// or else null. The caller must still check that it is unchanged().
  StreamState* recent(Stream handle, Lifetime lifetime) const {
    StreamState* const it = recent_[slot_of(handle)];
    const bool ready = it != nullptr && it->handle_ == handle && !it->unusable_ &&
                       !it->owes_event() && !may_be_capturing() &&
                       (it->durable_ || lifetime != Lifetime::kDurable);
    return ready ? it : nullptr;
  }
  /// Whether the driver says that the handle is still this stream's, and that it is not capturing.
  bool unchanged(const StreamState& stream) const noexcept;
  /// A short cut to find_freer() and PendingBlocks, for a block that only its own stream has used,
  /// where that is not fenced. True if the block may now go straight back to its free list.
  /// A `handle` that turns out to be dead becomes kOwnStream, so that the driver gets it only once.
  bool cover_free(StreamState& own, Stream& handle);

  /// Asks the driver again about a stream that is known to exist. False if there is no answer.
  bool refresh(StreamState& stream, bool named = false);

  /// The stream that frees a block, given as `handle`, which may be kOwnStream or kNoStream. It has
  /// just been asked about, unless nothing `needs_asking`.
  Freer find_freer(const Range& block, Stream handle, bool needs_asking);

  /// False if none of these streams has a capture announced, or was capturing when last seen.
  bool may_be_capturing() const { return capture_signs_ > 0; }

  Epoch epoch() const { return epoch_; }
  void close_epoch() { ++epoch_; }
  /// Gives the epoch for a free on this stream.
  Epoch stamp_free(StreamState& stream) const { return stream.last_free_ = epoch_; }

 private:
  friend class Captures;
  friend class Fences;
  friend class Streams;

  // Special handles name a different stream on each device, and perhaps in each thread.
  using Key = std::tuple<Stream, int, std::thread::id>;

  static Key key_of(Stream handle, StreamKind kind, int device, std::thread::id thread);
  static constexpr int kRecentBits = 6;
  static std::size_t slot_of(Stream handle) {
    return static_cast<std::uint64_t>(handle) * 0x9E3779B97F4A7C15 >> (64 - kRecentBits);
  }

  /// Drops a stream that is unused() and has no free ranges.
  void forget(Iterator stream);
  void set_capturing(StreamState& stream, bool capturing);
  /// `change` is 1 for a new announcement of a capture, and -1 at its end.
  void count_announcement(StreamState& stream, int change);
  StreamState& add(const Key& key, int device, StreamKind kind);
  void add_bystander(int device, Stream handle);
  /// The id is left out where that is not needed or the gate does not let it be asked.
  struct Answer {
    StreamInfo info;
    bool has_id = false;
  };
  Answer ask(const StreamState& stream, Naming naming, bool named);
  static bool is_another_stream(const StreamState& known, const Answer& answer);
  void update(StreamState& stream, const Answer& answer, bool named);
  void tell_gate(StreamState& stream, bool capturing);
  void start_fencing(StreamState& stream) const;
  void make_durable(StreamState& stream);
  void mark_destroyed(StreamState& stream);
  void note_failure(StreamState& stream, const std::exception& error);

  Epoch epoch_ = 1;
  int capture_signs_ = 0;  // announcements, and streams last seen capturing
  std::array<StreamState*, 1 << kRecentBits> recent_{};  // created streams of this device
  DeviceDriver& driver_;
  const bool durable_streams_;
  StreamDirectory* directory_ = nullptr;
  // A bit for each device whose streams are fenced, and for those whose are still to be made.
  std::uint64_t fenced_devices_ = 0;
  std::uint64_t undiscovered_ = 0;
  Epoch discovered_up_to_ = 0;
  Epoch before_strangers_ = 0;  // the last that is known to have ended before there were any
  std::size_t bystanders_ = 0;

  std::list<StreamState> streams_;
  std::map<Key, StreamState*> by_handle_;  // the latest stream with each handle
};

}  // namespace tally
