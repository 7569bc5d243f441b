// Results for programs and spreadsheets. The keys are in docs/traces.md and docs/compare.md.
#pragma once

#include <span>
#include <string>

#include "command/analysis/comparison.h"

namespace tally {

/// An object for one result; a list for several.
std::string replay_json(std::span<const ReplayResult> results);

// A record for each trace and allocator. The minimum limits have keys only if they were asked for.
std::string comparison_json(std::span<const Comparison> comparisons, bool least_cap);
std::string comparison_csv(std::span<const Comparison> comparisons, bool least_cap);

/// `text` as a JSON string.
std::string json_text(std::string_view text);

}  // namespace tally
