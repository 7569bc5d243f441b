// What a user can set, and its text form: "key=value,key=value". See docs/settings.md.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "allocator/memory/tuning.h"
#include "base/bytes.h"

namespace tally {

enum class Mode : std::uint8_t { kAuto, kPages, kSegments };

/// A size, or if `share` is not 0, that share of each device's memory.
struct Amount {
  Bytes bytes = kUnlimited;
  double share = 0;
  double whole = 1;  ///< 100 for a percentage.

  /// A share gives at least one byte, as 0 may mean "off".
  Bytes on(Bytes memory) const {
    if (share == 0) return bytes;
    return std::max<Bytes>(1, static_cast<Bytes>(share / whole * static_cast<double>(memory)));
  }
  bool operator==(const Amount&) const = default;
};

struct Settings {
  Mode mode = Mode::kAuto;
  std::optional<Amount> release_threshold;      ///< Absent is `auto`; 0 is off.
  std::optional<ReleasePolicy> release_policy;  ///< Absent follows the threshold.
  Moves moves = Moves::kOn;
  bool trim = false;
  std::optional<bool> timer;  ///< Absent is `auto`.
  Amount limit;
  Amount cache_limit;              ///< Of idle bytes on each device.
  std::optional<Amount> headroom;  ///< Absent is `auto`; 0 is off.
  Bytes overflow = 0;              ///< The most in host pages for each GPU.
  bool durable_streams = false;
  std::string trace;
  bool log = false;
  // These three are for the process around the allocator.
  bool lines = false;
  bool top = false;
  std::string oom_reports;  ///< A folder. Empty is off.
  PagingConstants paging;   ///< It has no text form: only benchmarks vary it.

  /// These settings with the ones that `text` names changed. Throws Errc::kBadSetting.
  Settings with(std::string_view text) const;

  /// These settings as changed by TALLYALLOC_CONF.
  Settings with_environment() const;

  /// Every setting, in a form that with() reads.
  std::string text() const;

  ReleasePolicy policy() const {
    return release_policy.value_or(release_threshold ? ReleasePolicy::kStrict
                                                     : ReleasePolicy::kAdaptive);
  }

  bool operator==(const Settings&) const = default;
};

}  // namespace tally
