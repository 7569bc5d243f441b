// A user's own allocator, as the source of a pool's segments.
#pragma once

#include "backends/backend.h"

namespace tally {

/// It is called, and destroyed, with no lock held.
class SegmentSource {
 public:
  SegmentSource() = default;
  SegmentSource(const SegmentSource&) = delete;
  SegmentSource& operator=(const SegmentSource&) = delete;
  virtual ~SegmentSource() = default;

  /// 0 means out of memory.
  virtual Address allocate(Bytes size) TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
  virtual void free(Address base, Bytes size) TALLY_EXCLUDES(device_lock, mapping_lock) = 0;
};

}  // namespace tally
