// The lines of a trace (docs/traces.md). Everything that writes one goes through here.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/nanos.h"

namespace tally {

inline constexpr std::string_view kTraceMark = "# tallyalloc trace ";
inline constexpr int kTraceVersion = 4;
/// A second title line, which goes on with "pages" or "segments".
inline constexpr std::string_view kTraceOrigin = "# recorded under tallyalloc with ";

struct TraceRow {
  using Number = std::optional<std::uint64_t>;

  Nanos time{};
  std::string_view op;
  Number id;
  Number size;
  Number stream;
  // From version 2 on.
  std::string_view device;
  std::uint64_t thread = 0;
  std::uint64_t pool = 0;  ///< 0 is none.
  // From version 3 on. These come from trace_cell().
  std::string_view region;
  std::string_view tag;
  std::string_view line;
};

/// A row that stands for no event. Its text goes in the column `region`.
struct Note {
  std::string_view op;
  TraceRow::Number id;
  TraceRow::Number size;
  std::string text;
};

/// `pages` is absent unless the job ran under tallyalloc.
std::string trace_header(std::optional<bool> pages, int version = kTraceVersion);
void append_row(std::string& text, const TraceRow& row, int version = kTraceVersion);

/// A name as a cell: percent-encoded, so that it can neither end the cell or the line, nor be a
/// formula or a number to a spreadsheet.
std::string trace_cell(std::string_view name);

}  // namespace tally
