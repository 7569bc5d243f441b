// What `tallyalloc info` prints.
#pragma once

#include <string>

#include "allocator/settings.h"

namespace tally {

/// The back ends and devices found, the mode that `settings` lead to on each, and the versions.
std::string describe_machine(const Settings& settings);

}  // namespace tally
