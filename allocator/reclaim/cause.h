// Why memory is going back to the driver, which decides what that may take and whether it may wait.
#pragma once

#include <cstdint>

namespace tally {

enum class Cause : std::uint8_t {
  /// The defaults' own idea. It takes only what can go with no wait for the device, which rules out
  /// segments, and it leaves what a graph may use.
  kUnasked,
  /// A setting of the user's, such as a strict threshold. It may wait for the device once the known
  /// streams are idle. It too leaves what a graph may use.
  kSetting,
  /// The program has asked, or memory is short. It waits for the device, and takes all idle memory.
  kRequest,
};

}  // namespace tally
