// A private pool: segments that only its own requests use, and that stay at their addresses for as
// long as it is referenced. Lock: the device lock.
#pragma once

#include <map>
#include <memory>

#include "accounting/memory_event.h"
#include "allocator/heap/free_index.h"

namespace tally {

struct Pool {
  PoolId id = PoolId::kNone;
  PoolName name;
  int references = 1;
  int regions = 0;  ///< Its segments, and those that the driver is being asked for.
  Bytes reserved = 0;
  bool lends = false;  ///< See PoolOption.
  bool unsplit = false;
  /// It serves ordinary requests while a device that has had pages is switched to segments.
  bool ordinary = false;
  std::shared_ptr<SegmentSource> source;
  /// A graph may replay on any stream, so no event can show that its memory is idle. Memory
  /// therefore never passes from one stream to another inside a pool.
  std::map<StreamState*, FreeLists> free_lists;
};

/// Whether idle memory there is ordinary cache, which a release returns like any other.
inline bool is_cache(const Pool* pool) {
  return pool == nullptr || (pool->ordinary && pool->references > 0);
}

inline PoolName name_of(const Pool* pool) {
  return pool != nullptr ? pool->name : PoolName{};
}

}  // namespace tally
