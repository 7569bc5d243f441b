// One device's private pools. A pool lasts until it has neither references nor segments.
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

class Pools {
 public:
  Pools(Device device, DeviceMutex& mutex, Journal& journal)
      : device_(device), mutex_(mutex), journal_(journal) {}

  void create(PoolId id, std::shared_ptr<SegmentSource> source, PoolName name);
  /// Throws unless there is such a pool, and it has references.
  Pool& at(PoolId id);
  /// Gives the number of references that are left.
  int add_references(PoolId id, int change);
  void drop_all_references();
  bool any_unreferenced() const;
  /// Destroys the pools that have neither references nor segments.
  void drop_finished() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  // The free lists of a device that has had pages hold free parts of them. So while it is switched
  // to segments, ordinary requests go to a pool of their own. See Pool::ordinary.
  bool has_ordinary_pool() const { return ordinary_ != PoolId::kNone; }
  void begin_ordinary_pool(PoolId unused_id);
  void end_ordinary_pool();

  /// Where a request on `stream` looks for memory, if it names the pool `id` or PoolId::kNone.
  FreeList& free_list_for(StreamState& stream, Band band, PoolId id);

  /// A free range for an ordinary request, in a pool that lends. Null if there is none.
  Range* find_to_borrow(const Miss& miss);

 private:
  const Device device_;
  DeviceMutex& mutex_;
  Journal& journal_;
  std::map<PoolId, Pool> pools_;
  PoolId ordinary_ = PoolId::kNone;
};

}  // namespace tally
