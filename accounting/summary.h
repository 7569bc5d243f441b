// The ledger as a table for people.
#pragma once

#include <string>

#include "accounting/ledger.h"

namespace tally {

/// A row for each device, and one for each device type after its devices.
std::string format_summary(const Snapshot& snapshot, bool colour);

}  // namespace tally
