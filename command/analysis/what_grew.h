// Says which holders of a trace's memory were growing.
#pragma once

#include <string>
#include <vector>

#include "traces/readers/trace.h"

namespace tally {

/// A sentence for each of the fastest few, up to the moment after `played` events.
std::vector<std::string> what_grew(const Trace& trace, std::size_t played);

}  // namespace tally
