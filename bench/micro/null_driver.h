// What a benchmark can ask of the null driver.
#pragma once

#include <atomic>
#include <cstdint>

namespace tally::micro {

struct NullDriver {
  std::atomic<std::uint64_t> pages_mapped = 0;
  /// While this is set streams are busy, and a call that maps a page or waits does not return.
  std::atomic<bool> stall = false;
  std::atomic<int> stalled_calls = 0;
};

__attribute__((visibility("default"))) NullDriver& null_driver();

}  // namespace tally::micro
