// Everything that happens to one device's cache between requests: following the streams, and
// giving memory back, whether for the threshold, on request, or because memory is short.
//
// Giving back has two halves. A *sweep* takes idle memory out of the lanes, as draining ranges, and
// fences. Once the fence has completed, in the same call or a later one, the memory is returned.
//
// Locks: the device's, which every function that is given it may let go of for a while.
#pragma once

#include <cstdint>
#include <optional>

#include "allocator/pager.h"
#include "allocator/pending_blocks.h"
#include "allocator/segments.h"
#include "allocator/store.h"

namespace tally {

class Upkeep {
 public:
  Upkeep(Store& store, Pager& pager, Segments& segments, PendingBlocks& pending)
      : store_(store), pager_(pager), segments_(segments), pending_(pending) {}

  /// Counts a call, and says whether it should go on to attend().
  bool due() { return --countdown_ <= 0; }
  /// The same after a free.
  bool due_after_free() {
    return store_.trigger.crossed(store_.tally) || store_.cache_limit.exceeded(store_.tally) ||
           due();
  }
  void attend_soon() { countdown_ = 0; }

  /// Runs a release that is due and returns what earlier ones left. Blocks only for a strict
  /// release, and not for long. A failure of the driver leaves the work for a later call. Says
  /// whether this call ran a release.
  bool attend(Lock& lock, Timeline& caller);

  /// An explicit release: waits for the streams, or is put off if there is a capture, here or in
  /// another device's cache.
  bool release(Lock& lock, bool capture_elsewhere);

  /// Waits for the streams, and returns all idle memory.
  void flush(Lock& lock);

  /// Returns the wholly idle segments, with a bounded wait.
  void trim(Lock& lock, Timeline& caller);

  /// Starts to return memory until at most `keep` bytes are held. Does not wait.
  void shrink(Lock& lock, Bytes keep);

  /// `size` idle bytes were asked for. They outlast the adaptive policy, and releases under way.
  void keep_reserve(Bytes size);

  /// Starts to return the idle segments of pools that nobody refers to, and drops the empty ones.
  void retire_pools(Lock& lock);

  /// The same, and waits until those segments are back, unless there is a capture.
  void return_pools(Lock& lock);

  /// Learns how far the streams are, fencing `epoch` and whatever else is waiting, and acts on it.
  /// The caller holds the mapping mutex.
  void catch_up(Lock& lock, Epoch epoch = 0);

 private:
  enum class Wait : std::uint8_t { kNever, kBounded, kUntilDone };

  struct Sweep {
    Epoch epoch = 0;
    Keep keep;
    bool again = false;  // there were pending blocks, which can be drained only later
  };

  /// Sets `released` as soon as a release counts as run, which it does even if this then throws.
  void release_if_due(Lock& lock, Timeline& caller, bool& released);
  void keep_to_cache_limit();
  void age_frees();
  void count_release(Bytes size);
  bool put_off_by_capture(bool capture_elsewhere = false);
  void release_all(Lock& lock, Timeline* caller, Wait wait);
  void return_all(Lock& lock, Timeline* caller, Wait wait);
  Bytes staying() const;
  Bytes drain(Keep keep);
  Bytes sweep(Keep keep);
  void free_segments(Lock& lock, Timeline* caller, bool fenced);
  void drop_dead_pools(Lock& lock);
  void forget_idle_streams();
  bool has_chores() const;

  std::int64_t countdown_ = 1;
  Store& store_;
  Pager& pager_;
  Segments& segments_;
  PendingBlocks& pending_;
  std::optional<Sweep> sweep_;
  Nanos aged_at_{};
  bool deferred_ = false;
  bool requested_ = false;  // the deferred release was an explicit one
  int calls_since_sweep_ = 0;
  std::size_t most_streams_ = 16;
};

}  // namespace tally
