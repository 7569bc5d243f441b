// Figures that several reports derive from a result in the same way.
#pragma once

#include <chrono>
#include <cstdint>

#include "backends/meter.h"

namespace tally {

inline double milliseconds(Nanos time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

inline std::uint64_t microseconds(Nanos time) {
  return static_cast<std::uint64_t>(time / std::chrono::microseconds(1));
}

inline std::uint64_t all_calls(const Meter& meter) {
  std::uint64_t sum = 0;
  for (const std::uint64_t count : meter.calls) sum += count;
  return sum;
}

}  // namespace tally
