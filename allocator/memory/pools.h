// One device's private pools. A pool lasts until it has been released and has no extents.
// Lock: the device lock, which is unlocked while a user's allocator is destroyed.
#pragma once

#include <map>
#include <memory>

#include "accounting/journal.h"
#include "allocator/heap/miss.h"
#include "allocator/heap/pool.h"
#include "allocator/streams/stream_table.h"

namespace tally {

class Pools {
 public:
  Pools(DeviceDriver& driver, Journal& journal, std::atomic<std::uint64_t>& last_id)
      : driver_(driver), journal_(journal), last_id_(last_id) {}

  // A pool passes through these in turn, and keeps its address.
  std::map<PoolId, Pool> in_use;
  std::map<PoolId, Pool> released;

  Pool& create(std::shared_ptr<SegmentSource> source, PoolName name);
  /// Throws unless there is such a pool in use.
  Pool& at(PoolId id);
  void release(Pool& pool);
  /// For the end of the cache, of which the journal is not told.
  void abandon_all();
  /// The pool for a capture that was begun without one. It keeps its memory while the graph lives,
  /// and is then taken over by the stream's next such capture.
  Pool& for_graph(const Graph& graph, const StreamState& stream);
  /// Releases those whose graphs are gone, and if asked those whose graphs' end cannot be known.
  void release_graph_pools(bool immortal_too);

  // `pool` is null for ordinary memory.
  static void add_extent(Pool* pool) {
    if (pool != nullptr) ++pool->extents;
  }
  void remove_extent(Pool* pool);
  /// Keeps the pool for one scope, in which the device may be unlocked for a while.
  [[nodiscard]] auto hold(Pool* pool) {
    add_extent(pool);
    return absl::Cleanup([this, pool] { remove_extent(pool); });
  }

  /// Destroys the released pools that have no extents.
  void drop_finished() TALLY_DEVICE_LOCK_ONLY;

  /// Where a request on `stream` looks for memory, if it names the pool `id` or PoolId::kNone.
  /// A pool that has to be of segments ignores the region.
  FreeList& free_list_for(StreamState& stream, Band band, PoolId id, Region region = nullptr);

  /// A free range for an ordinary request, in a pool that lends, or for a library's capture in its
  /// stream's ordinary memory. Null if there is none.
  Range* find_to_borrow(const Miss& miss);

 private:
  void end_use(Pool& pool);

  DeviceDriver& driver_;
  Journal& journal_;
  std::atomic<std::uint64_t>& last_id_;
  std::vector<Pool*> graph_pools_;
  std::map<PoolId, Pool> finished_;
  std::map<PoolName, int> pools_by_name_;
};

}  // namespace tally
