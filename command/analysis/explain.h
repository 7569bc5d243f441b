// Says whether a job's memory goes to fragmentation or to real demand, and what would help.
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

struct Explanation {
  std::vector<std::string> findings;  ///< The first is the verdict.
  std::vector<Row> table;
  std::vector<std::string> advice;
};

/// Of several devices, takes the one that ran out of memory last, or else the fullest.
Explanation explain(const Trace& trace, const ExplainOptions& options);

}  // namespace tally
