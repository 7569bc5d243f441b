// What a user can set, and its text form: "key=value,key=value". See docs/settings.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "allocator/memory/tuning.h"
#include "base/bytes.h"

namespace tally {

enum class Mode : std::uint8_t { kAuto, kPages, kSegments };

struct Settings {
  Mode mode = Mode::kAuto;
  std::optional<Bytes> release_threshold;       ///< Absent is `auto`; 0 is off.
  std::optional<ReleasePolicy> release_policy;  ///< Absent follows the threshold.
  Moves moves = Moves::kOn;
  bool trim = false;
  std::optional<bool> timer;  ///< Absent is `auto`.
  Bytes limit = kUnlimited;
  double limit_fraction = 1;  ///< Of each device's memory. At most one of the two limits is set.
  Bytes cache_limit = kUnlimited;  ///< Of idle bytes on each device.
  /// Of each device's memory. Where one is not 0 it holds, and the size beside it is kUnlimited.
  double threshold_percent = 0;
  double cache_limit_percent = 0;
  Bytes overflow = 0;  ///< The most in host pages for each GPU.
  bool durable_streams = false;
  std::string trace;
  bool log = false;
  // These three are for the process-wide allocator's adapters.
  bool lines = false;
  bool top = false;
  std::string oom_reports;  ///< A folder. Empty is off.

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

  Bytes limit_on(Bytes device_memory) const;
  Bytes cache_limit_on(Bytes device_memory) const;
  /// 0 for `auto` and `off`.
  Bytes threshold_on(Bytes device_memory) const;

  bool operator==(const Settings&) const = default;
};

}  // namespace tally
