// Says where a job's memory goes (a leak, other users, fragmentation, real demand), and what would
// help.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "command/replay/timing.h"
#include "traces/readers/trace.h"

namespace tally {

struct ExplainOptions {
  /// What the job could have of a device. An out-of-memory event in a snapshot tells this itself.
  std::optional<Bytes> device_memory;
  bool least_caps = true;  ///< Without them there is no table, and it is many times quicker.
  Timing timing;
};

/// In the order in which it is read. The first two parts together are a few lines.
struct Explanation {
  std::vector<std::string> findings;  ///< The first is the verdict.
  std::vector<std::string> advice;
  std::vector<std::string> details;
  std::vector<Row> ranks;  ///< Of a job in which several have run out.
  std::vector<Row> table;  ///< Of the simulated allocators.
};

/// Of several devices, takes the one that ran out of memory last, or else the fullest.
Explanation explain(const Trace& trace, const ExplainOptions& options);

}  // namespace tally
