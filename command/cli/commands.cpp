#include "command/cli/commands.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "command/analysis/ranks.h"
#include "command/cli/info.h"
#include "command/cli/progress_bar.h"
#include "command/cli/top.h"
#include "command/doctor/doctor.h"
#include "command/report/csv.h"
#include "command/report/page.h"
#include "command/report/records.h"
#include "command/report/tables.h"

namespace tally {
namespace {

[[noreturn]] void reject(const std::string& why) {
  throw Error(Errc::kInvalidArgument, why);
}

void print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

Settings settings(const Arguments& arguments, const Settings& base) {
  Settings result = base.with_environment();
  // A TALLYALLOC_CONF left over from recording a job must not make a replay overwrite its trace.
  result.trace.clear();
  for (const std::string& text : arguments.conf) result = result.with(text);
  return result;
}

std::optional<Bytes> device_memory(const Arguments& arguments) {
  if (!arguments.device_memory) return {};
  if (arguments.backend.value_or("sim") != "sim") {
    reject("--device-memory is for sim; on a real device use the setting limit=SIZE");
  }
  const Bytes memory = parse_bytes(*arguments.device_memory).value_or(0);
  if (memory == 0 || memory > kLargestDevice) {
    reject(concat("--device-memory takes a size up to 16TiB, such as 24GiB, not ",
                  quote(*arguments.device_memory)));
  }
  return memory;
}

Timing timing(const Arguments& arguments) {
  if ((arguments.prices || arguments.lag) && arguments.backend.value_or("sim") != "sim") {
    reject("--prices and --lag are for sim; a real device has its own");
  }
  return read_timing(arguments.prices, arguments.lag);
}

Trace load(const Arguments& arguments, const std::string& path) {
  if (std::ranges::count(arguments.traces, "-") > 1) reject("standard input can be read only once");
  Trace trace;
  try {
    trace = read_trace(path);
  } catch (const std::bad_alloc&) {
    throw std::runtime_error(concat(printable(path), " is too large to read: ", kOutOfHostMemory));
  }
  for (const std::string& warning : trace.warnings)
    tell_user(concat("warning: ", printable(path), ": ", warning));
  return trace;
}

ReplayOptions replay_options(const Arguments& arguments) {
  ReplayOptions options{.backend = arguments.backend.value_or("sim"), .verify = arguments.verify};
  options.settings = settings(arguments, options.settings);
  const auto loops = parse_number<std::uint32_t>(arguments.loops);
  if (!loops) reject(concat("--loop takes a count from 0 up, not ", quote(arguments.loops)));
  options.loops = *loops;
  options.timing = timing(arguments);
  options.device_memory = device_memory(arguments).value_or(options.device_memory);
  for (const std::string& path : arguments.traces) {
    if (!options.settings.trace.empty() && same_file(path, options.settings.trace)) {
      reject(concat("trace=", printable(options.settings.trace),
                    " would overwrite the trace being replayed"));
    }
  }
  return options;
}

/// `notes` gets what the reader of the results should know about the specs.
std::vector<AllocatorSpec> specs(const Arguments& arguments, std::vector<std::string>& notes) {
  SpecDefaults defaults;
  defaults.backend = arguments.backend.value_or("");
  if (arguments.backend && defaults.backend != "sim" && defaults.backend != "cuda") {
    reject(concat("compare runs on the back end sim or cuda, not ", quote(defaults.backend)));
  }
  if (arguments.least_cap && defaults.backend == "cuda") reject("--least-cap is for sim");
  defaults.settings = settings(arguments, defaults.settings);
  if (defaults.settings != SpecDefaults{}.settings) {
    notes.push_back(
        concat("tallyalloc starts from the settings ", printable(defaults.settings.text()), "."));
  }
  return arguments.allocators.empty() ? default_specs(defaults, notes)
                                      : parse_specs(arguments.allocators, defaults);
}

/// Of one job, with the one to explain first. A file in a folder that is no trace is passed over.
std::vector<RankReport> read_ranks(const Arguments& arguments, bool from_folder) {
  std::vector<RankReport> reports;
  for (const std::string& path : arguments.traces) {
    if (path == "-") reject("standard input cannot be one of several traces");
    try {
      reports.emplace_back(path, read_trace(path));
    } catch (const TraceError& error) {
      if (!from_folder) throw;
      tell_user(concat("warning: leaving out ", error.what()));
    }
  }
  if (reports.empty()) reject("none of the folder's files can be read");
  const std::size_t all = reports.size();
  if (from_folder) keep_latest_job(reports);
  if (reports.size() < all)
    tell_user(concat("leaving out ", count_of(all - reports.size(), "report"), " of earlier jobs"));
  sort_by_blame(reports);
  return reports;
}

void prepare(std::optional<OutputFile>& file, const std::optional<std::string>& path,
             const Arguments& arguments) {
  if (path == "-") reject("--html and --timeline take a file, as standard output has the results");
  if (path) file.emplace(*path, arguments.traces);
}

}  // namespace

int run_doctor(const Arguments& arguments) {
  doctor::Options options{
      .settings = settings(arguments, {}), .json = arguments.json, .colour = wants_colour(stdout)};
  if (arguments.device) {
    std::string_view number = *arguments.device;
    for (const DeviceType type : {DeviceType::kCuda, DeviceType::kHip}) {
      if (options.type || !number.starts_with(concat(to_string(type), ":"))) continue;
      options.type = type;
      number.remove_prefix(to_string(type).size() + 1);
    }
    options.index = parse_number<int>(number).value_or(-1);
    if (options.index < 0) {
      reject(concat("--device takes a GPU such as cuda:1, hip:0 or 1, not ",
                    quote(*arguments.device)));
    }
  }
  const doctor::Result result = doctor::examine(options);
  print(result.report);
  return static_cast<int>(result.verdict);
}

Status run_replay(const Arguments& arguments) {
  ReplayOptions options = replay_options(arguments);
  std::vector<ReplayResult> results;
  for (const std::string& path : arguments.traces) {
    const Trace trace = load(arguments, path);
    ProgressBar bar(trace.name);
    options.progress = [&bar](double share_done) { bar.show(share_done); };
    results.push_back(replay(trace, options));
  }
  print(arguments.json ? replay_json(results)
                       : replay_table(results, options.timing, wants_colour(stdout)));
  Status status = kDone;
  for (const ReplayResult& result : results) {
    if (!result.out_of_memory) continue;
    tell_user(concat(printable(result.trace), ": ", *result.out_of_memory));
    status = kOutOfMemory;
  }
  return status;
}

Status run_compare(const Arguments& arguments) {
  std::optional<OutputFile> page;
  std::optional<OutputFile> timeline;
  prepare(page, arguments.html, arguments);
  prepare(timeline, arguments.timeline, arguments);
  if (page && timeline && same_file(*arguments.html, *arguments.timeline)) {
    reject("--html and --timeline name the same file");
  }
  CompareOptions options{device_memory(arguments), arguments.least_cap, page.has_value()};
  options.timing = timing(arguments);
  std::vector<std::string> notes;
  std::vector<AllocatorSpec> allocators = specs(arguments, notes);

  std::vector<Comparison> comparisons;
  std::vector<std::string> sections;
  for (const std::string& path : arguments.traces) {
    const Trace trace = load(arguments, path);
    ProgressBar bar(trace.name);
    bar.show(0);
    options.progress = [&bar](double share_done) { bar.show(share_done); };
    const Comparison& comparison = comparisons.emplace_back(compare(trace, allocators, options));
    if (comparison.dropped) {
      tell_user(concat("warning: leaving out ", *comparison.dropped));
      allocators.pop_back();
      for (Comparison& it : comparisons) it.outcomes.resize(allocators.size());
    }
    if (timeline && comparisons.size() == 1) timeline->write(kTimelineHeader);
    if (timeline) write_timeline(trace, comparison, *timeline);
    if (page)
      sections.push_back(page_section(
          trace, comparison,
          explain(trace, {options.device_memory, !trace.failures.empty(), options.timing})));
  }

  if (arguments.json || arguments.csv) {
    print((arguments.json ? comparison_json : comparison_csv)(comparisons, arguments.least_cap));
    // A machine without a GPU is the rule, but a peer that the build lacks must not go unnoticed.
    for (const std::string& note : notes) {
      if (note.starts_with("cub ")) tell_user(note);
    }
  } else {
    std::string text = comparison_table(comparisons, wants_colour(stdout));
    for (const std::string& note : comparison_notes(comparisons)) text += note + "\n";
    for (const std::string& note : notes) text += note + "\n";
    print(text);
  }
  if (timeline) timeline->commit();
  if (page) {
    page->write(make_page(sections, notes));
    page->commit();
  }
  return kDone;
}

Status run_explain(Arguments arguments) {
  std::error_code missing;
  const bool from_folder =
      arguments.traces.size() == 1 && std::filesystem::is_directory(arguments.traces[0], missing);
  if (from_folder) arguments.traces = traces_in(arguments.traces[0]);
  const ExplainOptions options{device_memory(arguments), true, timing(arguments)};
  std::optional<OutputFile> page;
  prepare(page, arguments.html, arguments);
  std::vector<RankReport> ranks;
  if (arguments.traces.size() > 1) ranks = read_ranks(arguments, from_folder);
  const Trace trace = load(arguments, ranks.empty() ? arguments.traces[0] : ranks[0].path);
  if (ranks.empty()) ranks.emplace_back(arguments.traces[0], trace);
  Explanation explanation = explain(trace, options);
  add_ranks(ranks, explanation);
  print(explanation_text(explanation, wants_colour(stdout)));
  if (page) {
    SpecDefaults defaults;
    defaults.backend = "sim";
    const std::vector<std::string> names{
        "tallyalloc,tallyalloc-segments,torch-native,torch-expandable"};
    const Comparison comparison =
        compare(trace, parse_specs(names, defaults), {.layout = true, .timing = options.timing});
    page->write(make_page(std::array{page_section(trace, comparison, explanation)}, {}));
    page->commit();
  }
  return kDone;
}

Status run_convert(const Arguments& arguments) {
  OutputFile file(arguments.output, arguments.traces);
  const Trace trace = load(arguments, arguments.traces[0]);
  write_trace(trace, file);
  file.commit();
  return kDone;
}

Status run_top(const Arguments& arguments) {
  show_top({.once = arguments.once, .json = arguments.json, .prometheus = arguments.prometheus},
           print);
  return kDone;
}

Status run_info(const Arguments& arguments) {
  print(describe_machine(settings(arguments, {})));
  return kDone;
}

}  // namespace tally
