// The doctor's report, for a terminal.
#pragma once

#include <string>

#include "command/doctor/child.h"

namespace tally::doctor {

/// `report` is what --json prints.
std::string report_text(const Json& report, bool colour);

}  // namespace tally::doctor
