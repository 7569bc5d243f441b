// Plays a job through other allocators and settings, to see which would have helped.
#pragma once

#include "command/analysis/explain.h"
#include "command/replay/replay.h"

namespace tally {

/// Adds the table, its advice and its caveats. `room` is what the job can have, if that is known.
void add_remedies(const Trace& trace, const ExplainOptions& options, std::optional<Bytes> room,
                  Explanation& out);

/// The trace under the allocator that the job ran with, or a model of that, with its layout.
ReplayResult simulate_as_run(const Trace& trace, const ExplainOptions& options);

/// For a job that needs more than its `room`.
std::string advice_on_demand(Bytes need, Bytes room);

}  // namespace tally
