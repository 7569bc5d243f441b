// What PyTorch's allocator did in a snapshot, in the terms of a replay.
#pragma once

#include "command/replay/replay.h"

namespace tally {

/// The figures and history of a snapshot's own recording, which the trace must have. The layout is
/// at the peak, or at `failure` if that is given.
ReplayResult recorded_result(const Trace& trace, const FailedRequest* failure = nullptr);

}  // namespace tally
