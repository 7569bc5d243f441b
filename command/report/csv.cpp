#include "command/report/csv.h"

#include <algorithm>

#include "base/text.h"
#include "command/analysis/profile.h"
#include "command/report/figures.h"
#include "traces/format.h"
#include "traces/readers/formats.h"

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

/// Uses the oldest version of the format that can say it all.
class TraceWriter {
 public:
  TraceWriter(const Trace& trace, OutputFile& file) : trace_(trace), file_(file) {
    for (const std::string& name : trace.devices)
      devices_.push_back(name.empty() ? "cuda:0" : csv_text(name));
  }

  void write() {
    const bool ours = trace_.ran_under != RanUnder::kPyTorch;
    const bool pages = trace_.ran_under == RanUnder::kOurPages;
    file_.write(trace_header(ours ? std::optional(pages) : std::nullopt, version_));
    for (const TraceNote& it : trace_.notes) {
      row({.op = it.op, .id = it.id, .size = it.size, .region = trace_cell(it.text)},
          {.device = it.device}, it.stack);
    }
    auto failure = trace_.failures.begin();
    for (std::size_t next = 0; next <= trace_.events.size(); ++next) {
      if (version_ >= 3 && next > 0 && next == trace_.start)
        row({.op = "begin"}, trace_.events[next - 1]);
      for (; failure != trace_.failures.end() && failure->before == next; ++failure)
        write_failure(*failure);
      if (next < trace_.events.size()) write_event(trace_.events[next]);
    }
  }

 private:
  int find_version() const {
    const auto all_up_to = [this](Op last) {
      return std::ranges::all_of(trace_.events,
                                 [last](const TraceEvent& it) { return it.op <= last; });
    };
    const bool has_holders = !trace_.recording && !trace_.block_stacks.empty();
    if (std::ranges::any_of(trace_.notes, [](const TraceNote& it) { return it.op != "growth"; }))
      return 4;
    if (has_holders || !trace_.failures.empty() || !trace_.notes.empty() ||
        !all_up_to(Op::kPoolRelease))
      return 3;
    return trace_.devices.size() == 1 && all_up_to(Op::kStep) ? 1 : 2;
  }

  void write_failure(const FailedRequest& failure) {
    const TraceEvent& request = failure.request;
    if (failure.room) row({.op = "limit", .size = failure.room}, request);
    row({.op = "fail", .size = request.size, .stream = request.stream}, request, failure.stack);
  }

  void write_event(const TraceEvent& event) {
    const bool allocates = event.op == Op::kAlloc;
    const bool has_stream = allocates || event.op == Op::kRecordStream;
    TraceRow cells{.op = kOpNames[static_cast<std::size_t>(event.op)]};
    if (has_stream || event.op == Op::kFree) cells.id = event.block + 1;
    if (allocates) cells.size = event.size;
    if (has_stream) cells.stream = event.stream;
    row(cells, event, allocates ? trace_.stack_of(event.block) : 0);
  }

  void row(TraceRow cells, const TraceEvent& event, std::uint32_t stack = 0) {
    const std::string tag = trace_cell(trace_.stacks.stacks[stack].tag);
    const std::string line = trace_cell(trace_.stacks.stacks[stack].line);
    cells.time = event.time;
    cells.device = devices_[event.device];
    cells.pool = event.pool;
    cells.tag = tag;
    cells.line = line;
    std::string text;
    append_row(text, cells, version_);
    file_.write(text);
  }

  const Trace& trace_;
  OutputFile& file_;
  const int version_ = find_version();
  std::vector<std::string> devices_;
};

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
  TraceWriter(trace, file).write();
}

void write_timeline(const Trace& trace, const Comparison& comparison, OutputFile& file) {
  for (const Outcome& outcome : comparison.outcomes) write_history(trace, outcome, file);
  if (comparison.recorded) write_history(trace, *comparison.recorded, file);
}

}  // namespace tally
