// Says which holders of a trace's memory were growing.
#pragma once

#include <string>
#include <vector>

#include "traces/readers/trace.h"

namespace tally {

struct WhatGrew {
  std::vector<std::string> sentences;  ///< One for each of the few that have gained most.
  /// If growth that goes on from iteration to iteration is much of what is live: a sentence on all
  /// of it, and what keeps it if that is known.
  std::string leak;
  std::string keeper;
  Bytes leaked = 0;
};

/// Up to the moment after `played` events.
WhatGrew what_grew(const Trace& trace, std::size_t played);

}  // namespace tally
