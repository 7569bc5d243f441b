// The ledger as a table for people.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "accounting/ledger.h"
#include "base/text.h"

namespace tally {

/// Visits each device, and after the last device of a type, that type as a whole.
void for_each_line(const Snapshot& snapshot,
                   const std::function<void(Device, bool whole_type, const Tally&)>& visit);

/// Those lines, under a header.
std::vector<Row> summary_rows(const Snapshot& snapshot);
std::string format_summary(const Snapshot& snapshot, bool colour);

}  // namespace tally
