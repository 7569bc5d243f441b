// The report as one HTML page that needs nothing else. Its markup and scripts are in page/.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "command/analysis/comparison.h"
#include "command/analysis/explain.h"

namespace tally {

/// The page with "%DATA%" where the data go. The build makes it of the files in page/.
extern const std::string_view kPageTemplate;

/// What the page shows of one trace, as JSON. The comparison has layouts.
std::string page_section(const Trace& trace, const Comparison& comparison,
                         const Explanation& explanation);

std::string make_page(std::span<const std::string> sections, std::span<const std::string> notes);

}  // namespace tally
