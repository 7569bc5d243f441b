// The fields of one CSV line.
#pragma once

#include <string_view>
#include <vector>

namespace tally {

/// Fills `fields` with views into `line`, without their quotes and surrounding blanks. A doubled
/// quote inside a field stays doubled. False if a quote is not closed, or is followed by more text.
bool split_row(std::string_view line, char separator, std::vector<std::string_view>& fields);

}  // namespace tally
