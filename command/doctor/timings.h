// How long the driver's calls take on this machine, beside what the simulator charges for them.
#pragma once

#include "backends/backend.h"
#include "command/doctor/child.h"

namespace tally::doctor {

/// A list of {"call", "measured_us", "simulated_us"}, each the median of many calls on 2 MiB.
/// The calls on pages are left out unless `pages`.
Json time_driver_calls(Backend& backend, int device, bool pages);

}  // namespace tally::doctor
