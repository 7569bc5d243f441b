// How fast a simulated device and its driver are: the options --prices and --lag.
#pragma once

#include <string>

#include "backends/sim/sim_backend.h"

namespace tally {

struct Timing {
  Prices prices;
  Nanos lag = SimOptions{}.work_time;  ///< How long after it is queued a kernel ends.
  /// What the user has changed, as the end of a sentence that says "simulated". Fit for a terminal.
  std::string note;
};

/// Throws Errc::kInvalidArgument, with the cause.
Timing read_timing(const std::optional<std::string>& prices, const std::optional<std::string>& lag);

}  // namespace tally
