// The search for the smallest limit that a trace fits in.
#pragma once

#include "command/replay/replay.h"

namespace tally {

inline constexpr Bytes kLargestDevice = 16 * kTiB;

/// The smallest limit on each device under which a trace finishes.
struct LeastCap {
  Bytes limit = 0;
  double ratio = 1;  ///< To the peak live bytes of the fullest device.
  std::uint64_t flushes = 0;
};

/// `play` replays the trace under a limit. `ample` is a replay with none. Nothing if no limit up to
/// kLargestDevice is enough. The result fits, and 0.1% less does not. The search for still lower
/// limits that fit is thinned out so that it plays about `scan_events` events and driver calls.
std::optional<LeastCap> find_least_cap(const Trace& trace, const ReplayResult& ample,
                                       std::size_t scan_events,
                                       const std::function<ReplayResult(Bytes limit)>& play);

}  // namespace tally
