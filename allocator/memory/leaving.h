// What returning idle pages and returning idle segments have in common.
#pragma once

#include <optional>

#include "allocator/heap/graph_memory.h"
#include "allocator/heap/pool.h"
#include "allocator/streams/stream_state.h"

namespace tally {

/// How much idle memory is to leave. Pages and segments go whole, so that cannot be met exactly.
struct Quota {
  Bytes wanted = 0;
  bool at_least = false;                ///< Take more rather than less.
  const GraphMemory* spared = nullptr;  ///< What this keeps stays.
};

inline bool spares(const GraphMemory* spared, Span span) {
  return spared != nullptr && spared->keeps(span);
}

/// Which stale and leaving ranges may go back now.
struct Clearance {
  Epoch safe = 0;
  Epoch waited_for = 0;  ///< The last epoch that a wait for the whole device has covered.
  bool pools_too = false;

  /// Whether the known streams are done with it.
  bool streams_allow(const Range& range) const {
    if (range.epoch > safe) return false;
    if (range.extent->pool == nullptr || range.state == RangeState::kStale) return true;
    // A pool's blocks, unlike others, become free while their stream still owes an event.
    return pools_too &&
           (range.free_list == nullptr || range.free_list->stream->has_passed(range.epoch));
  }
  /// A graph may have been launched on any stream, so only a wait for the device rules it out.
  bool may_have_replays(const Range& range) const {
    const Pool* const pool = range.extent->pool;
    return pool != nullptr && pool->may_be_replaying() && range.state == RangeState::kLeaving &&
           range.epoch > waited_for;
  }
  bool allows(const Range& range) const { return streams_allow(range) && !may_have_replays(range); }
};

/// The driver time that one call may spend on returning memory. The rest is left for later calls.
class Slice {
 public:
  Slice() = default;  ///< It never ends.
  Slice(Backend& clock, Nanos length) : clock_(&clock), length_(length) {}

  /// Asked before each piece of work. The time counts from the first, which is always allowed.
  bool allows_more() {
    if (clock_ == nullptr || used_up_) return !used_up_;
    const Nanos now = clock_->stopwatch();
    if (!start_) start_ = now;
    used_up_ = now - *start_ >= length_;
    return !used_up_;
  }

  /// Whether a piece of work has been turned down.
  bool used_up() const { return used_up_; }

 private:
  Backend* clock_ = nullptr;
  Nanos length_{};
  std::optional<Nanos> start_;
  bool used_up_ = false;
};

}  // namespace tally
