// One device's private pools. A pool lasts until it has neither references nor extents.
// Lock: the device lock, which is unlocked while a user's allocator is destroyed.
#pragma once

#include <map>
#include <memory>

#include "accounting/journal.h"
#include "allocator/heap/miss.h"
#include "allocator/heap/pool.h"
#include "allocator/streams/stream_state.h"
#include "base/device_locks.h"

namespace tally {

/// Whether the streams are done with a draining range, if they have all passed the epoch `safe`.
inline bool can_go(const Range& range, Epoch safe) {
  if (range.epoch > safe) return false;
  // A pool's blocks, unlike others, become free while their stream still owes an event.
  return range.extent->pool == nullptr || range.free_list == nullptr ||
         range.free_list->stream->has_passed(range.epoch);
}

/// Whether a graph may still be running in a draining range. It may have been launched on any
/// stream, so only a wait for the device, which has covered the epoch `waited_for`, can rule that
/// out.
inline bool may_have_replays(const Range& range, Epoch waited_for) {
  const Pool* const pool = range.extent->pool;
  return pool != nullptr && pool->may_be_replaying() && range.state == Range::State::kDraining &&
         range.epoch > waited_for;
}

class Pools {
 public:
  /// Keeps a pool, if there is one, for a scope in which the device may be unlocked.
  class Hold {
   public:
    Hold(Pools& pools, Pool* pool) : pools_(pools), pool_(pool) { add_extent(pool_); }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() { pools_.remove_extent(pool_); }

   private:
    Pools& pools_;
    Pool* const pool_;
  };

  /// `last_id` is the latest that any device has given a pool.
  Pools(Device device, DeviceMutex& mutex, Journal& journal, std::atomic<std::uint64_t>& last_id)
      : device_(device), mutex_(mutex), journal_(journal), last_id_(last_id) {}

  PoolId unused_id() { return PoolId{++last_id_}; }

  void create(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name);
  /// Throws unless there is such a pool, and it has references.
  Pool& at(PoolId id);
  Pool& add_references(PoolId id, int change);
  void drop_all_references();

  /// The pool for a capture that was begun without one. It keeps its memory while the graph lives,
  /// and is then taken over by the stream's next such capture.
  Pool& for_graph(const Graph& graph, const StreamState& stream);
  /// Releases those whose graphs are gone, and if asked those whose graphs' end cannot be known.
  void release_graph_pools(bool immortal_too);

  // `pool` is null for ordinary memory.
  static void add_extent(Pool* pool);
  void remove_extent(Pool* pool);

  std::map<PoolId, Pool>& referenced() { return referenced_; }
  /// Those that have no references, but still have extents.
  std::map<PoolId, Pool>& released() { return released_; }
  /// Destroys the pools that have neither references nor extents.
  void drop_finished() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  // The free lists of a device that has had pages hold free parts of them. So while it is switched
  // to segments, ordinary requests go to a pool of their own. See Pool::ordinary.
  bool has_ordinary_pool() const { return ordinary_ != PoolId::kNone; }
  void begin_ordinary_pool();
  Pool& end_ordinary_pool();

  /// Where a request on `stream` looks for memory, if it names the pool `id` or PoolId::kNone.
  /// A pool that has to be of segments ignores the region.
  FreeList& free_list_for(StreamState& stream, Band band, PoolId id, Region region = nullptr);

  /// A free range for an ordinary request, in a pool that lends, or for a library's capture in its
  /// stream's ordinary memory. Null if there is none.
  Range* find_to_borrow(const Miss& miss);

 private:
  void release(Pool& pool);

  const Device device_;
  DeviceMutex& mutex_;
  Journal& journal_;
  std::atomic<std::uint64_t>& last_id_;
  std::vector<Pool*> graph_pools_;
  // A pool passes through these in turn, and keeps its address.
  std::map<PoolId, Pool> referenced_;
  std::map<PoolId, Pool> released_;
  std::map<PoolId, Pool> finished_;
  std::map<PoolName, int> pools_by_name_;
  PoolId ordinary_ = PoolId::kNone;
};

}  // namespace tally
