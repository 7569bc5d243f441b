// Gives one device's idle memory back to the driver. Releases decides when.
//
// That takes two steps. A *sweep* takes idle memory out of the free lists, marks it as *draining*,
// and records a fence. Once the fence has completed, in the same call or a later one, the memory is
// unmapped or freed. Until then a miss can still take it back. Unless a limit is being enforced or
// all memory was asked for, each call spends only a slice of time on that.
//
// Locks: the device lock, which most functions here unlock for a while, and the mapping lock.
#pragma once

#include <cstdint>
#include <optional>

#include "allocator/memory/pager.h"
#include "allocator/memory/pools.h"
#include "allocator/memory/segments.h"
#include "allocator/reclaim/cause.h"
#include "allocator/reclaim/schedule.h"
#include "allocator/streams/idle_streams.h"
#include "allocator/streams/pending_blocks.h"

namespace tally {

/// How many reserved bytes may stay. Pages and segments go whole, so that cannot be met exactly.
struct Keep {
  Bytes bytes = 0;
  bool is_limit = false;  ///< Keep less rather than more.
  Cause cause = Cause::kUnasked;
};

/// How long to wait for the streams.
enum class Wait : std::uint8_t { kNever, kBounded, kUntilDone };

/// Who is having the memory returned.
struct Caller {
  /// That of the call in progress, if there is one. It is known to exist, so the driver can be
  /// asked whether it is idle.
  StreamState* stream = nullptr;
  /// The timer leaves the private pools alone, as they may run the program's own code.
  bool is_timer = false;
  /// The program has called to end a capture. A release that it asked for meanwhile may wait now.
  bool ends_capture = false;
};

class Reclaimer {
 public:
  Reclaimer(Backend& backend, DeviceMutex& mutex, MappingMutex& mapping_mutex, Heap& heap,
            GraphMemory& graph_memory, const StreamTable& streams, Journal& journal,
            Captures& captures, Fences& fences, PendingBlocks& pending, IdleStreams& idle_streams,
            Pools& pools, Pager& pager, Segments& segments, MaintenanceSchedule& schedule);

  /// Starts to return memory until `keep` is met, and says how many bytes. Does not wait.
  Bytes sweep(Keep keep) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Changes how much a sweep that is under way will keep.
  void set_keep(Bytes limit) TALLY_REQUIRES(device_lock);
  /// The reserved bytes that are not draining.
  Bytes staying() const TALLY_REQUIRES(device_lock);
  bool draining() const TALLY_REQUIRES(device_lock) {
    return sweep_ || !heap_.draining().empty() || heap_.has_stale_host_pages();
  }
  /// Whether any of that is the timer's to return.
  bool draining_cache() const TALLY_REQUIRES(device_lock);
  /// Whether the last call has left memory that is ready to go, for lack of time.
  bool out_of_time() const TALLY_REQUIRES(device_lock) { return out_of_time_; }

  /// See GraphMemory::review().
  void review_graphs() TALLY_REQUIRES(device_lock);

  /// Polls the streams and acts on what has finished: pending blocks become free, and stale and
  /// draining pages are unmapped. It first fences `epoch`, and whatever else is waiting for one.
  /// See Fences::fence() for `at_stake`.
  void catch_up(Epoch epoch, Bytes at_stake) TALLY_REQUIRES(device_lock, mapping_lock);
  /// The same, if anything is waiting and no other thread is mapping. Also frees drained segments
  /// if the device is idle.
  void catch_up_if_needed(Caller caller) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Returns all the idle memory that `cause` may take. What `wait` does not cover follows at later
  /// calls.
  void return_all(Caller caller, Wait wait, Cause cause) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Waits for the device, and until all idle memory is back, also what other threads are freeing.
  void flush(Cause cause = Cause::kRequest) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Waits for the streams, and returns what is stale or draining already.
  void finish_returns() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Returns the wholly idle segments, with a bounded wait.
  void trim(StreamState& caller) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Starts to return the idle memory of a pool without references, and drops it if it has none.
  void retire(Pool& pool) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Waits until the idle memory of such pools with this name is back, unless there is a capture.
  void return_pools(PoolName name) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

 private:
  struct Sweep {
    Epoch epoch = 0;
    Keep keep;
    bool again = false;  // there were pending blocks, which can be drained only later
  };

  /// Ends after `length`, unless memory has to go back at once.
  Slice slice(Nanos length) const TALLY_REQUIRES(device_lock);
  void note_end_of(const Slice& slice) TALLY_REQUIRES(device_lock);
  void catch_up(Epoch epoch, Bytes at_stake, Slice& slice)
      TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes drain(Keep keep) TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes drain(Pool& pool, Cause cause) TALLY_REQUIRES(device_lock, mapping_lock);
  const GraphMemory* spared_by(Cause cause) const TALLY_REQUIRES(device_lock) {
    return cause != Cause::kRequest ? &graph_memory_ : nullptr;
  }
  /// Whether it may take memory that can go back only after a wait for the device.
  bool may_wait(Cause cause) const { return cause != Cause::kUnasked || !frees_wait_; }
  void note_drained(Cause cause) TALLY_REQUIRES(device_lock);
  void wait_for_all(Epoch epoch) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Returns what catch_up() cannot: segments, pools' pages, and what needs a wait for the device.
  void return_with_device_wait(Caller caller, bool just_waited, Slice& slice)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void unmap_pools(Slice& slice) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  Backend& backend_;
  const bool frees_wait_ = backend_.type() != DeviceType::kCpu;
  DeviceMutex& mutex_;
  MappingMutex& mapping_mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  GraphMemory& graph_memory_ TALLY_GUARDED_BY(device_lock);
  const StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  Captures& captures_ TALLY_GUARDED_BY(device_lock);
  Fences& fences_;
  PendingBlocks& pending_ TALLY_GUARDED_BY(device_lock);
  IdleStreams& idle_streams_ TALLY_GUARDED_BY(device_lock);
  Pools& pools_ TALLY_GUARDED_BY(device_lock);
  Pager& pager_;
  Segments& segments_;
  MaintenanceSchedule& schedule_ TALLY_GUARDED_BY(device_lock);
  std::optional<Sweep> sweep_ TALLY_GUARDED_BY(device_lock);
  bool urgent_ TALLY_GUARDED_BY(device_lock) = false;  // what is draining is not to go in slices
  // Some of what is draining has a cause that may wait for the device.
  bool may_wait_ TALLY_GUARDED_BY(device_lock) = false;
  bool out_of_time_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
