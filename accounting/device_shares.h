// Who has each byte of one GPU. It holds no pointer, so that it can be shared with other processes.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/fixed_text.h"

namespace tally {

/// Invariant: the parts add up to `total`, which is 0 if the driver would not say.
struct DeviceShares {
  struct Neighbour {
    std::uint64_t pid = 0;
    FixedText<64> name;  ///< Empty if it is not known.
    Bytes bytes = 0;
  };

  Bytes total = 0;
  Bytes live = 0;
  Bytes idle_cache = 0;                   ///< With the freed blocks that wait for a stream.
  Bytes idle_pools = 0;                   ///< Of graphs and MemPools.
  Bytes this_process = 0;                 ///< Outside the allocator.
  std::array<Neighbour, 5> neighbours{};  ///< The largest first.
  Bytes unattributed = 0;  ///< All that is outside, unless the driver tells the processes apart.
  Bytes free = 0;

  Bytes outside() const { return excess(total, live + idle_cache + idle_pools + free); }
  /// Whether anything that is outside has been put down to a process.
  bool is_divided() const { return unattributed < outside(); }

  struct Part {
    std::string_view key;  ///< The field's name, or "other_process".
    std::string label;     ///< To follow its size in a sentence.
    Bytes bytes = 0;
    const Neighbour* neighbour = nullptr;
  };
  std::vector<Part> parts() const;
  /// A sentence with the parts that are not empty.
  std::string text() const;
};

inline constexpr std::array<std::pair<std::string_view, Bytes DeviceShares::*>, 6> kShareFields{{
    {"live", &DeviceShares::live},
    {"idle_cache", &DeviceShares::idle_cache},
    {"idle_pools", &DeviceShares::idle_pools},
    {"this_process", &DeviceShares::this_process},
    {"unattributed", &DeviceShares::unattributed},
    {"free", &DeviceShares::free},
}};
inline constexpr std::string_view kOtherProcess = "other_process";

}  // namespace tally
