// Results as text for people.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "command/analysis/comparison.h"
#include "command/analysis/explain.h"

namespace tally {

/// A row for each result, and their mean if there are several.
std::string replay_table(std::span<const ReplayResult> results, const Timing& timing, bool colour);

/// A table for each trace, one of the means if there are several, and where tallyalloc loses.
std::string comparison_table(std::span<const Comparison> comparisons, bool colour);

/// What a reader has to know about how the figures came about, a sentence each.
std::vector<std::string> comparison_notes(std::span<const Comparison> comparisons);

std::string explanation_text(const Explanation& explanation, bool colour);

}  // namespace tally
