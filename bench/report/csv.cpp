#include "bench/report/csv.h"

#include <algorithm>

#include "allocator/recorder.h"
#include "base/text.h"
#include "bench/analysis/profile.h"
#include "bench/readers/formats.h"
#include "bench/report/figures.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;

void write_history(const Trace& trace, const Outcome& outcome, OutputFile& file) {
  const std::string names = concat(csv_text(trace.name), ",", csv_text(outcome.allocator), ",");
  HistoryCursor history(outcome.result.history);
  for_each_moment(trace, [&](std::size_t played, const TraceEvent& event, Bytes live) {
    if (played > outcome.result.played) return;
    file.write(concat(names, played, ",", trace.timed ? concat(microseconds(event.time)) : "", ",",
                      live, ",", history.reserved_after(played), "\n"));
  });
}

}  // namespace

std::string csv_text(std::string_view text) {
  std::string field = printable(text);
  const bool formula = trim_blanks(field).find_first_of("=+-@") == 0;
  const bool number = !field.empty() &&
                      field.find_first_not_of("0123456789.,:/-+eE% ") == field.npos &&
                      field.find_first_of("0123456789") != field.npos;
  if (formula || number) field = concat("'", field);
  if (field.find_first_of(",;\"") == field.npos) return field;
  std::string quoted = "\"";
  for (const char c : field) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

void write_trace(const Trace& trace, OutputFile& file) {
  const bool plain =
      trace.devices.size() == 1 &&
      std::ranges::all_of(trace.events, [](const TraceEvent& it) { return it.op <= Op::kStep; });
  file.write(plain ? "time_us,op,id,size,stream\n"
                   : concat(kTraceMark, kTraceVersion,
                            "\ntime_us,op,id,size,stream,device,thread,pool\n"));
  std::vector<std::string> devices;
  devices.reserve(trace.devices.size());
  for (const std::string& name : trace.devices)
    devices.push_back(name.empty() ? "cuda:0" : csv_text(name));
  const auto field = [](bool present, std::uint64_t value) {
    return present ? concat(",", value) : ",";
  };
  for (const TraceEvent& event : trace.events) {
    const bool allocates = event.op == Op::kAlloc;
    const bool has_stream = allocates || event.op == Op::kRecordStream;
    std::string line =
        concat(microseconds(event.time), ",", kOpNames[static_cast<std::size_t>(event.op)],
               field(has_stream || event.op == Op::kFree, event.block + 1),
               field(allocates, event.size), field(has_stream, event.stream));
    if (!plain)
      line += concat(",", devices[event.device], ",0", field(event.pool != 0, event.pool));
    file.write(line += '\n');
  }
}

void write_timeline(const Trace& trace, const Comparison& comparison, OutputFile& file) {
  for (const Outcome& outcome : comparison.outcomes) write_history(trace, outcome, file);
  if (comparison.recorded) write_history(trace, *comparison.recorded, file);
}

}  // namespace tally
