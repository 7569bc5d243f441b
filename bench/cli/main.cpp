// The tallyalloc command: its arguments and its exit status.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <cstdio>
#include <filesystem>

#include "accounting/text.h"
#include "bench/cli/info.h"
#include "bench/cli/progress_bar.h"
#include "bench/cli/report.h"
#include "bench/replay/replay.h"

namespace tally {
namespace {

enum Status : std::uint8_t { kDone = 0, kOutOfMemory = 1, kBadInput = 2, kFailure = 3 };

struct Arguments {
  std::vector<std::string> traces;
  std::vector<std::string> conf;
  std::string backend = "sim";
  std::optional<std::string> device_memory;
  std::string loops = "0";
  bool verify = false;
  bool json = false;

  Settings settings(const Settings& base) const {
    Settings result = base.with_environment();
    // A TALLYALLOC_CONF left over from recording a job must not make a replay overwrite its trace.
    result.trace.clear();
    for (const std::string& text : conf) result = result.with(text);
    return result;
  }
};

void complain(std::string_view message) {
  std::fputs(concat("tallyalloc: ", message, "\n").c_str(), stderr);
}

void print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

ReplayOptions replay_options(const Arguments& arguments) {
  const auto reject = [](const std::string& why) { throw Error(Errc::kInvalidArgument, why); };
  ReplayOptions options{.backend = arguments.backend, .verify = arguments.verify};
  options.settings = arguments.settings(options.settings);
  const auto loops = parse_number<std::uint32_t>(arguments.loops);
  if (!loops) reject(concat("--loop takes a count from 0 up, not ", quote(arguments.loops)));
  options.loops = *loops;
  if (arguments.device_memory) {
    if (options.backend != "sim")
      reject("--device-memory is for sim; on a real device use --conf limit=SIZE");
    options.device_memory = parse_bytes(*arguments.device_memory).value_or(0);
    if (options.device_memory == 0 || options.device_memory > 16 * kTiB) {
      reject(concat("--device-memory takes a size up to 16TiB, such as 24GiB, not ",
                    quote(*arguments.device_memory)));
    }
  }
  for (const std::string& path : arguments.traces) {
    std::error_code missing;
    if (std::filesystem::equivalent(path, options.settings.trace, missing)) {
      reject(concat("trace=", printable(path), " would overwrite the trace being replayed"));
    }
  }
  return options;
}

Status run_replay(const Arguments& arguments) {
  ReplayOptions options = replay_options(arguments);
  std::vector<ReplayResult> results;
  for (const std::string& path : arguments.traces) {
    const Trace trace = read_trace(path);
    ProgressBar bar(trace.name);
    options.progress = [&bar](double share_done) { bar.show(share_done); };
    results.push_back(replay(trace, options));
  }
  print(arguments.json ? json_report(results) : table_report(results, wants_colour(stdout)));
  Status status = kDone;
  for (const ReplayResult& result : results) {
    if (!result.out_of_memory) continue;
    complain(concat(printable(result.trace), ": ", *result.out_of_memory));
    status = kOutOfMemory;
  }
  return status;
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("A caching device allocator with built-in accounting.", "tallyalloc");
  app.set_version_flag("--version", "tallyalloc " TALLY_VERSION);
  app.require_subcommand(1);

  CLI::App& replay = *app.add_subcommand("replay", "Run allocation traces through the allocator");
  replay.add_option("TRACE", arguments.traces, "A CSV trace, gzipped or not; - is standard input")
      ->required()
      ->type_name("");
  replay.add_option("--backend", arguments.backend, "sim (the default), cpu or cuda")
      ->type_name("NAME");
  replay
      .add_option("--device-memory", arguments.device_memory,
                  "The simulated device's memory (80GiB)")
      ->type_name("SIZE");
  replay.add_option("--loop", arguments.loops, "Play the second half of the steps N more times")
      ->type_name("N");
  replay.add_flag("--verify", arguments.verify,
                  "Write a pattern into each block and check it (cpu, cuda)");
  replay.add_flag("--json", arguments.json, "Print JSON instead of a table");

  CLI::App& info = *app.add_subcommand("info", "List the back ends, devices, modes and versions");
  for (CLI::App* const command : {&replay, &info}) {
    command
        ->add_option("--conf", arguments.conf,
                     "Settings such as mode=segments,trim=on, on top of TALLYALLOC_CONF")
        ->type_name("SETTINGS")
        ->allow_extra_args(false);
  }

  // The Python package's command takes this one itself, and hands the others to this program.
  app.add_subcommand("run", "Run a command with tallyalloc under PyTorch")
      ->preparse_callback([](std::size_t /*arguments*/) {
        throw Error(Errc::kInvalidArgument,
                    "run comes with the Python package: pip install it, and use its command");
      });

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kBadInput;
  }
  if (replay) return run_replay(arguments);
  print(describe_machine(arguments.settings({})));
  return kDone;
}

}  // namespace
}  // namespace tally

int main(int argc, char** argv) {
  using namespace tally;
  try {
    return run(argc, argv);
  } catch (const TraceError& error) {
    complain(error.what());
    return kBadInput;
  } catch (const Error& error) {
    complain(error.what());
    return error.code() == Errc::kDriver ? kFailure : kBadInput;
  } catch (const std::exception& error) {
    complain(error.what());
    return kFailure;
  }
}
