// The tallyalloc command: its arguments and its exit status.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/error.h"
#include "base/text.h"
#include "command/cli/commands.h"
#include "command/replay/replay.h"
#include "traces/readers/trace.h"

namespace tally {
namespace {

CLI::Option& add_traces(CLI::App& command, Arguments& arguments) {
  return *command
              .add_option("TRACE", arguments.traces,
                          "Our CSV, a PyTorch snapshot or Chrome trace, an RMM log or a minimalloc "
                          "CSV, gzipped or "
                          "not; - is standard input")
              ->required()
              ->type_name("");
}

/// An option with one value, which is checked later, so that the message can be ours.
void add_value(CLI::App& command, const std::string& name, std::optional<std::string>& value,
               const std::string& type, const std::string& help) {
  command.add_option(name, value, help)->type_name(type);
}

CLI::App& add_replay(CLI::App& app, Arguments& arguments) {
  CLI::App& replay = *app.add_subcommand("replay", "Run allocation traces through the allocator");
  add_traces(replay, arguments);
  add_value(replay, "--backend", arguments.backend, "NAME", "sim (the default), cpu, cuda or hip");
  add_value(replay, "--device-memory", arguments.device_memory, "SIZE",
            "The simulated device's memory (80GiB)");
  replay.add_option("--loop", arguments.loops, "Play the second half of the steps N more times")
      ->type_name("N");
  replay.add_flag("--verify", arguments.verify,
                  "Write a pattern into each block and check it (not on sim)");
  replay.add_flag("--json", arguments.json, "Print JSON instead of a table");
  return replay;
}

CLI::App& add_compare(CLI::App& app, Arguments& arguments) {
  CLI::App& compare =
      *app.add_subcommand("compare", "Run traces through several allocators, side by side");
  add_traces(compare, arguments);
  compare
      .add_option("--allocators", arguments.allocators,
                  "Of tallyalloc, tallyalloc-segments, torch-native, torch-expandable, cub,\n"
                  "cuda-malloc-async and plugin:lib.so, each with settings if you like:\n"
                  "torch-native,torch-native:max_split_size_mb=256. By default, all that can run")
      ->type_name("A,B")
      ->allow_extra_args(false);
  compare.add_flag("--least-cap", arguments.least_cap, "Find the smallest limit that each fits in");
  add_value(compare, "--html", arguments.html, "FILE",
            "Write a page with charts, which works offline");
  add_value(compare, "--timeline", arguments.timeline, "FILE",
            "Write live and reserved bytes at each event, as CSV");
  add_value(compare, "--backend", arguments.backend, "NAME",
            "sim to touch no GPU, or cuda to run all on one. By default a GPU, if there\n"
            "is one, runs only cuda-malloc-async and plugins");
  add_value(compare, "--device-memory", arguments.device_memory, "SIZE",
            "The simulated device's memory (80GiB, or more if the live bytes need it)");
  CLI::Option* const json =
      compare.add_flag("--json", arguments.json, "Print JSON instead of a table");
  compare.add_flag("--csv", arguments.csv, "Print CSV instead of a table")->excludes(json);
  return compare;
}

CLI::App& add_doctor(CLI::App& app, Arguments& arguments) {
  CLI::App& doctor =
      *app.add_subcommand("doctor", "Check in under a minute that tallyalloc is sound on this GPU");
  add_value(doctor, "--device", arguments.device, "DEVICE",
            "Such as cuda:1 or hip:0; by default the first GPU");
  doctor.add_flag("--json", arguments.json, "Print a report to attach to a bug");
  return doctor;
}

int run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("A caching device allocator with built-in accounting.", "tallyalloc");
  app.set_version_flag("--version", "tallyalloc " TALLY_VERSION);
  app.require_subcommand(1);

  CLI::App& doctor = add_doctor(app, arguments);
  CLI::App& replay = add_replay(app, arguments);
  CLI::App& compare = add_compare(app, arguments);

  CLI::App& explain = *app.add_subcommand(
      "explain", "Say why a job ran out of memory, from its traces or their folder");
  add_traces(explain, arguments);
  add_value(explain, "--device-memory", arguments.device_memory, "SIZE",
            "How much of a device the job can have");
  add_value(explain, "--html", arguments.html, "FILE", "Also write a page with charts");

  for (CLI::App* const command : {&replay, &compare, &explain}) {
    add_value(*command, "--prices", arguments.prices, "DRIVER",
              "What the simulated driver's calls cost: h200 (the default), a100, rtx4050,\n"
              "a factor on the H200's such as 5x, or a file from doctor --json");
    add_value(*command, "--lag", arguments.lag, "TIME",
              "How far the simulated device is behind the host (100ms)");
  }

  CLI::App& top = *app.add_subcommand("top", "Watch the memory of your running processes");
  top.add_flag("--once", arguments.once, "Print the figures once, and end");
  CLI::Option* const json =
      top.add_flag("--json", arguments.json, "Print a line of JSON each time, with sizes in bytes");
  top.add_flag("--prometheus", arguments.prometheus,
               "Print the figures once, in Prometheus's text format")
      ->excludes(json);

  CLI::App& convert = *app.add_subcommand("convert", "Write a trace of any format as our CSV");
  add_traces(convert, arguments).expected(1)->allow_extra_args(false);
  convert
      .add_option("OUTPUT,-o,--output", arguments.output,
                  "Gzipped if it ends in .gz; standard output by default")
      ->type_name("FILE");

  CLI::App& info = *app.add_subcommand("info", "List the back ends, devices, modes and versions");
  for (CLI::App* const command : {&doctor, &replay, &compare, &info}) {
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
  if (doctor) return run_doctor(arguments);
  if (replay) return run_replay(arguments);
  if (compare) return run_compare(arguments);
  if (explain) return run_explain(arguments);
  if (top) return run_top(arguments);
  if (convert) return run_convert(arguments);
  return run_info(arguments);
}

}  // namespace
}  // namespace tally

int main(int argc, char** argv) {
  using namespace tally;
  try {
    return run(argc, argv);
  } catch (const TraceError& error) {
    tell_user(error.what());
    return kBadInput;
  } catch (const Error& error) {
    tell_user(error.what());
    return error.code() == Errc::kDriver ? kFailure : kBadInput;
  } catch (const std::bad_alloc&) {
    tell_user(kOutOfHostMemory);
    return kFailure;
  } catch (const std::exception& error) {
    tell_user(error.what());
    return kFailure;
  }
}
