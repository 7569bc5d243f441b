// What a program can ask of a private pool.
#pragma once

#include "backends/backend.h"

namespace tally {

struct PoolOptions {
  bool lends = false;     ///< Ordinary requests that are short of memory may take its free blocks.
  bool unsplit = false;   ///< Each block gets a segment to itself.
  bool shrinks = false;   ///< Until a graph uses it, a release on request returns its idle memory.
  bool segments = false;  ///< It gets segments, even where ordinary memory is pages.
  bool outlasts_launches = false;  ///< It is released only after its graphs' launches have ended.
};
using PoolOption = bool PoolOptions::*;

/// A user's own allocator, as the source of a pool's segments. Called and destroyed with no lock
/// held.
class SegmentSource {
 public:
  virtual ~SegmentSource() = default;

  /// 0 means out of memory.
  virtual Address allocate(Bytes size) TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
  virtual void free(Address base, Bytes size) TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
};

}  // namespace tally
