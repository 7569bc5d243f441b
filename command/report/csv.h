// CSV with a row for each event: a trace itself, or memory over its time.
#pragma once

#include <string>
#include <string_view>

#include "command/analysis/comparison.h"
#include "command/report/output_file.h"

namespace tally {

/// A user's text as a field that a spreadsheet takes for neither a formula, a number nor a date.
std::string csv_text(std::string_view text);

/// In format version 1 if that can say it all, and otherwise in version 2.
void write_trace(const Trace& trace, OutputFile& file);

inline constexpr std::string_view kTimelineHeader =
    "trace,allocator,event,time_us,live_bytes,reserved_bytes\n";

void write_timeline(const Trace& trace, const Comparison& comparison, OutputFile& file);

}  // namespace tally
