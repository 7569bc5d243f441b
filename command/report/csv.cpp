#include "command/report/csv.h"

#include <algorithm>

#include "allocator/trace_lines.h"
#include "base/text.h"
#include "command/analysis/profile.h"
#include "command/report/figures.h"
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
    if (version_ == 1) file_.write("time_us,op,id,size,stream\n");
    if (version_ > 1) file_.write(concat(kTraceMark, version_, "\n"));
    if (version_ == 2) file_.write("time_us,op,id,size,stream,device,thread,pool\n");
    if (version_ == 3 && trace_.ran_under != RanUnder::kPyTorch) {
      file_.write(
          concat(kTraceOrigin, trace_.ran_under == RanUnder::kOurPages ? "pages\n" : "segments\n"));
    }
    if (version_ == 3) file_.write(kTraceHeader);
    for (const TraceGrowth& it : trace_.growth)
      row("growth", {.device = it.device}, concat(",", it.per_step, ","), it.stack);

    auto failure = trace_.failures.begin();
    for (std::size_t next = 0; next <= trace_.events.size(); ++next) {
      if (version_ == 3 && next > 0 && next == trace_.start)
        row("begin", trace_.events[next - 1], ",,");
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
    if (has_holders || !trace_.failures.empty() || !trace_.growth.empty() ||
        !all_up_to(Op::kPoolRelease))
      return 3;
    return trace_.devices.size() == 1 && all_up_to(Op::kStep) ? 1 : 2;
  }

  void write_failure(const FailedRequest& failure) {
    const TraceEvent& request = failure.request;
    if (failure.room) row("limit", request, concat(",", *failure.room, ","));
    row("fail", request, concat(",", request.size, ",", request.stream), failure.stack);
  }

  void write_event(const TraceEvent& event) {
    const auto field = [](bool present, std::uint64_t value) {
      return present ? concat(value) : "";
    };
    const bool allocates = event.op == Op::kAlloc;
    const bool has_stream = allocates || event.op == Op::kRecordStream;
    row(kOpNames[static_cast<std::size_t>(event.op)], event,
        concat(field(has_stream || event.op == Op::kFree, event.block + 1), ",",
               field(allocates, event.size), ",", field(has_stream, event.stream)),
        allocates ? trace_.stack_of(event.block) : 0);
  }

  void row(std::string_view op, const TraceEvent& event, const std::string& id_size_stream,
           std::uint32_t stack = 0) {
    std::string line = concat(microseconds(event.time), ",", op, ",", id_size_stream);
    if (version_ > 1)
      line += concat(",", devices_[event.device], ",0,", event.pool != 0 ? concat(event.pool) : "");
    const Stacks::Stack& holder = trace_.stacks.stacks[stack];
    if (version_ > 2) line += concat(",,", trace_cell(holder.tag), ",", trace_cell(holder.line));
    file_.write(line += '\n');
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
