// Reads a minimalloc problem: buffers that are live over [lower, upper), in logical time.
#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "traces/readers/formats.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace minimalloc {
namespace {

enum Column : std::uint8_t { kId, kLower, kUpper, kSize, kAlignment, kGaps };
constexpr std::array<std::string_view, 6> kNames{"id",   "lower",     "upper",
                                                 "size", "alignment", "gaps"};

constexpr std::array<std::string_view, 5> kSums{"total", "totals", "total:", "subtotal",
                                                "grand total"};
constexpr Bytes kGivenAlignment = 512;

/// One end of a buffer's life. At equal times frees come first, and then the order of the rows.
struct End {
  std::uint64_t time = 0;
  bool starts = false;
  std::size_t buffer = 0;

  auto operator<=>(const End&) const = default;
};

Trace read(CsvTable& table) {
  std::vector<TraceEvent> buffers;
  std::vector<End> ends;
  std::unordered_set<std::string> ids;
  while (table.next()) {
    if (!ids.emplace(table.required(kId)).second) table.reject(kId, "is in an earlier row too");
    if (std::ranges::find(kSums, lower(table.text(kId))) != kSums.end()) {
      table.reject(kId, "looks like a spreadsheet's sum; delete the row, or rename the buffer");
    }
    const std::uint64_t from = table.number(kLower);
    const std::uint64_t to = table.number(kUpper);
    const Bytes size = table.number(kSize);
    if (to < from) table.reject(kUpper, concat("is before lower, ", from));
    if (!table.text(kGaps).empty()) table.reject(kGaps, "a trace cannot express");
    if (!table.text(kAlignment).empty() &&
        kGivenAlignment % std::max<Bytes>(table.number(kAlignment), 1) != 0) {
      table.reject(kAlignment, "a trace cannot express: blocks are aligned to 512 bytes");
    }
    if (size > TraceBuilder::kMostLive) table.reject(kSize, "is over 2^56");
    if (ends.size() == TraceBuilder::kMostEvents) table.fail("more than 2^28 events");
    if (from == to) continue;
    ends.push_back({from, true, buffers.size()});
    ends.push_back({to, false, buffers.size()});
    buffers.push_back({.size = size});
  }
  std::sort(ends.begin(), ends.end());

  const FilePlace file{table.place().file};
  TraceBuilder builder(file);
  builder.trace().timed = false;
  for (const End& end : ends) {
    builder.set_time(builder.trace().events.size());
    TraceEvent& buffer = buffers[end.buffer];
    if (end.starts) {
      buffer = builder.allocate(buffer);
    } else {
      builder.free(buffer);
    }
  }
  return builder.finish();
}

}  // namespace
}  // namespace minimalloc

const CsvColumns kMinimallocColumns{minimalloc::kNames, 4};

Trace read_minimalloc(CsvTable& table) {
  return minimalloc::read(table);
}

}  // namespace tally
