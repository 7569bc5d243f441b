// Durations, and instants counted from any fixed start.
#pragma once

#include <chrono>

namespace tally {

using Nanos = std::chrono::nanoseconds;

}  // namespace tally
