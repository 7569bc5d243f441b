// A private pool: segments that only its own requests use, and that stay at their addresses for as
// long as it is referenced. Lock: the device's.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "allocator/free_index.h"

namespace tally {

enum class PoolId : std::uint64_t { kNone = 0 };

/// A user's allocator behind a pool. It is called, and destroyed, with no lock held.
class SegmentSource {
 public:
  SegmentSource() = default;
  SegmentSource(const SegmentSource&) = delete;
  SegmentSource& operator=(const SegmentSource&) = delete;
  virtual ~SegmentSource() = default;

  /// 0 means out of memory.
  virtual Address allocate(Bytes size) = 0;
  virtual void free(Address base, Bytes size) = 0;
};

struct Pool {
  int references = 1;
  int regions = 0;  ///< Its segments, and the ones being bought.
  std::shared_ptr<SegmentSource> source;
  /// A graph may replay on any stream, so no marker shows its memory to be idle, and streams never
  /// share inside a pool.
  std::map<Timeline*, Lanes> lanes;
};

using Pools = std::map<PoolId, Pool>;

}  // namespace tally
