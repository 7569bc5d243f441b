// Replay results as text for people and as JSON.
#pragma once

#include <span>
#include <string>

#include "bench/replay/replay.h"

namespace tally {

/// A row for each result, and their mean if there are several.
std::string table_report(std::span<const ReplayResult> results, bool colour);

/// An object for one result; a list for several.
std::string json_report(std::span<const ReplayResult> results);

}  // namespace tally
