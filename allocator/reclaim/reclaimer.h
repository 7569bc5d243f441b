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
#include "allocator/reclaim/schedule.h"
#include "allocator/streams/idle_streams.h"
#include "allocator/streams/pending_blocks.h"

namespace tally {

/// How many reserved bytes may stay. Pages and segments go whole, so that cannot be met exactly.
struct Keep {
  Bytes bytes = 0;
  bool is_limit = false;         ///< Keep less rather than more.
  bool plain_pools_too = false;  ///< See Pool::is_plain().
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
};

class Reclaimer {
 public:
  Reclaimer(Backend& backend, DeviceMutex& mutex, MappingMutex& mapping_mutex, Heap& heap,
            Journal& journal, Captures& captures, Fences& fences, PendingBlocks& pending,
            IdleStreams& idle_streams, Pools& pools, Pager& pager, Segments& segments,
            MaintenanceSchedule& schedule);

  /// Starts to return memory until `keep` is met, and says how many bytes. Does not wait.
  Bytes sweep(Keep keep) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Changes how much a sweep that is under way will keep.
  void set_keep(Keep keep) TALLY_REQUIRES(device_lock);
  /// The reserved bytes that are not draining.
  Bytes staying() const TALLY_REQUIRES(device_lock);
  bool draining() const TALLY_REQUIRES(device_lock) {
    return sweep_ || !heap_.draining().empty() || heap_.has_stale_host_pages();
  }
  /// Whether any of that is the timer's to return.
  bool draining_cache() const TALLY_REQUIRES(device_lock);
  /// Whether the last call has left memory that is ready to go, for lack of time.
  bool out_of_time() const TALLY_REQUIRES(device_lock) { return out_of_time_; }

  /// Polls the streams and acts on what has finished: pending blocks become free, and stale and
  /// draining pages are unmapped. It first fences `epoch`, and whatever else is waiting for one.
  void catch_up(Epoch epoch = 0) TALLY_REQUIRES(device_lock, mapping_lock);
  /// The same, if anything is waiting and no other thread is mapping. Also frees drained segments
  /// if the device is idle.
  void catch_up_if_needed(Caller caller) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Returns all idle memory. What `wait` does not cover follows at later calls.
  void return_all(Caller caller, Wait wait) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Waits for the streams, and until all idle memory is back, also what other threads are freeing.
  void flush() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Waits for the streams, and returns what is stale or draining already.
  void finish_returns() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Returns the wholly idle segments, with a bounded wait.
  void trim(StreamState& caller) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  /// Starts to return the idle memory of a pool without references, and drops it if it has none.
  void retire(Pool& pool) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Waits until the idle memory of all such pools is back, unless there is a capture.
  void return_pools() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

 private:
  struct Sweep {
    Epoch epoch = 0;
    Keep keep;
    bool again = false;  // there were pending blocks, which can be drained only later
  };

  /// Ends after `length`, unless memory has to go back at once.
  Slice slice(Nanos length) const TALLY_REQUIRES(device_lock);
  void note_end_of(const Slice& slice) TALLY_REQUIRES(device_lock);
  void catch_up(Epoch epoch, Slice& slice) TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes drain(Keep keep) TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes drain(Pool& pool) TALLY_REQUIRES(device_lock, mapping_lock);
  Bytes drain_released_pools() TALLY_REQUIRES(device_lock, mapping_lock);
  /// Returns the draining segments, and the draining pages of pools.
  void return_with_device_wait(Caller caller, bool just_waited, Slice& slice)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void unmap_pools(Epoch safe, bool wait_for_device, Slice& slice) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  Backend& backend_;
  DeviceMutex& mutex_;
  MappingMutex& mapping_mutex_;
  const Heap& heap_ TALLY_GUARDED_BY(device_lock);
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
  bool out_of_time_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
