// The reader of each format. read_trace() chooses among them.
#pragma once

#include <array>

#include "traces/readers/csv_table.h"
#include "traces/readers/trace.h"

namespace tally {

/// In the order of TraceEvent::Op. Those after its last have no event of their own.
inline constexpr std::array<std::string_view, 23> kOpNames{
    "alloc",        "free",       "step",    "record_stream", "release", "pool_create",
    "pool_release", "bring_back", "pause",   "drop",          "resume",  "limit",
    "fail",         "begin",      "growth",  "gain",          "rate",    "keeper",
    "share",        "neighbour",  "process", "rank",          "worker"};

// Each of these is given a table that has found a header with its columns.
extern const CsvColumns kTraceColumns;
Trace read_csv_trace(CsvTable& table);

extern const CsvColumns kRmmColumns;
Trace read_rmm_log(CsvTable& table);

extern const CsvColumns kMinimallocColumns;
Trace read_minimalloc(CsvTable& table);

Trace read_snapshot(Input& input);
Trace read_chrome_trace(Input& input);

}  // namespace tally
