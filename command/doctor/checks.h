// The checks. Each gets a process that has not started the driver, and throws if it finds a fault.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "allocator/settings.h"
#include "base/device.h"
#include "command/doctor/child.h"

namespace tally::doctor {

struct Subject {
  Device device;
  Settings settings;
  Clock::time_point deadline;
};

struct Finding {
  std::string detail;
  bool skipped = false;  ///< There is nothing to check on this machine, or in this mode.
};

struct Check {
  std::string_view name;
  Finding (*run)(const Subject&);
};

std::span<const Check> all_checks();

}  // namespace tally::doctor
