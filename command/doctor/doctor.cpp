#include "command/doctor/doctor.h"

#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "backends/cuda/cuda_backend.h"
#include "backends/hip/hip_backend.h"
#include "base/text.h"
#include "command/doctor/checks.h"
#include "command/doctor/fixture.h"
#include "command/doctor/report_text.h"
#include "command/doctor/timings.h"
#include "process/host/host_program.h"

namespace tally::doctor {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kTimeForAll = 57s;
constexpr Nanos kTimeForOne = 20s;

/// Each also avoids whatever those before it avoid, at more cost in memory.
constexpr std::array<std::string_view, 3> kRemedies{"moves=completed", "moves=off",
                                                    "mode=segments"};

/// Sends the device's description and the timings. The process then stays, because without another
/// that has the GPU open, the driver may start from cold for each check.
void describe_device(const Options& options, const Channel& parent, Clock::time_point deadline) {
  std::shared_ptr<Backend> backend;
  const auto open = [&](DeviceType type) { backend = make_gpu_backend(type); };
  try {
    options.type ? open(*options.type) : static_cast<void>(choose_gpu_type(guess_gpu(), open));
    if (options.index >= backend->device_count()) {
      throw Error(Errc::kNoDevice, "there is no device ", options.index, " among the ",
                  backend->device_count(), " that ", to_string(backend->type()), " shows");
    }
  } catch (const Error& error) {
    if (error.code() != Errc::kNoDevice) throw;
    return parent.send({{"absent", error.what()}});
  }
  const Device device{backend->type(), options.index};
  const DeviceInfo info = backend->describe(device.index);
  const ModeChoice mode =
      choose_mode(*backend, device, options.settings.mode, {.exporter = find_exporter()});
  parent.send(
      {{"type", to_string(device.type)},
       {"index", device.index},
       {"name", printable(info.name)},
       {"memory", info.memory},
       {"free_memory", backend->free_memory(device.index)},
       {"visible_devices", backend->device_count()},
       {"driver", (device.type == DeviceType::kCuda ? cuda_versions : hip_versions)().running},
       {"mode", mode.pages() ? "pages" : "segments"},
       {"mode_reason", printable(mode.reason)}});
  parent.send(time_driver_calls(*backend, device.index, mode.pages()));
  parent.receive(deadline + 5s);
}

Json failed(std::string_view name, std::string_view detail) {
  return {
      {"name", name}, {"result", "failed"}, {"detail", printable(detail)}, {"avoided_by", nullptr}};
}

Json run_apart(const Check& check, Subject subject) {
  if (Clock::now() >= subject.deadline) return failed(check.name, "no time was left to run it");
  subject.deadline = std::min(subject.deadline, Clock::now() + kTimeForOne);
  try {
    Child child([&](const Channel& parent) {
      const Finding finding = check.run(subject);
      parent.send({{"name", check.name},
                   {"result", finding.skipped ? "skipped" : "passed"},
                   {"detail", finding.detail},
                   {"avoided_by", nullptr}});
    });
    Json outcome = child.receive(subject.deadline);
    child.expect_clean_exit(subject.deadline);
    return outcome;
  } catch (const Error& error) {
    return failed(check.name, error.what());
  }
}

/// The mildest setting under which the check no longer fails, found by running it again.
std::optional<std::size_t> find_remedy(const Check& check, const Subject& subject) {
  const auto avoids = [&](std::size_t remedy) {
    const Subject changed{subject.device, subject.settings.with(kRemedies.at(remedy)),
                          subject.deadline};
    return run_apart(check, changed)["result"] != "failed";
  };
  const std::size_t strongest = kRemedies.size() - 1;
  if (!avoids(strongest)) return {};
  for (std::size_t remedy = 0; remedy < strongest; ++remedy) {
    if (avoids(remedy)) return remedy;
  }
  return strongest;
}

/// Every check has its turn before any is run again.
void run_checks(const Subject& subject, Json& report) {
  Json& outcomes = report["checks"];
  const std::size_t first = outcomes.size();
  for (const Check& check : all_checks()) outcomes.push_back(run_apart(check, subject));
  if (report["device"]["mode"] != "pages") return;

  bool all_avoided = first == 0;
  std::optional<std::size_t> strongest;
  for (std::size_t i = 0; i < all_checks().size(); ++i) {
    Json& outcome = outcomes[first + i];
    if (outcome["result"] != "failed") continue;
    const std::optional<std::size_t> remedy = find_remedy(all_checks()[i], subject);
    if (remedy) outcome["avoided_by"] = kRemedies.at(*remedy);
    all_avoided &= remedy.has_value();
    strongest = std::max(strongest, remedy);
  }
  if (all_avoided && strongest) report["avoided_by"] = kRemedies.at(*strongest);
}

Verdict fill_in(const Options& options, Json& report, Clock::time_point deadline) {
  Child first([&](const Channel& parent) { describe_device(options, parent, deadline); });
  try {
    const Json device = first.receive(deadline);
    if (device.contains("absent")) {
      report["reason"] = printable(device["absent"].get<std::string>());
      return Verdict::kNoGpu;
    }
    report["device"] = device;
    report["driver_calls"] = first.receive(std::min(deadline, Clock::now() + kTimeForOne));
  } catch (const Error& error) {
    report["checks"].push_back(failed("driver", error.what()));
    if (report["device"].is_null()) return Verdict::kFailed;
  }
  const DeviceType type = report["device"]["type"] == "cuda" ? DeviceType::kCuda : DeviceType::kHip;
  const Settings settings{.mode = options.settings.mode, .moves = options.settings.moves};
  run_checks({{type, options.index}, settings, deadline}, report);
  const auto has_failed = [](const Json& it) { return it["result"] == "failed"; };
  const Json& outcomes = report["checks"];
  return std::any_of(outcomes.begin(), outcomes.end(), has_failed) ? Verdict::kFailed
                                                                   : Verdict::kSound;
}

}  // namespace

Result examine(const Options& options) {
  // If the caller has ignored this signal, no child's status could be had.
  std::signal(SIGCHLD, SIG_DFL);
  const Clock::time_point start = Clock::now();
  utsname system{};
  uname(&system);
  Json report{
      {"tallyalloc", TALLY_VERSION},
      {"system", printable(concat(system.sysname, " ", system.release, " ", system.machine))},
      {"settings", printable(options.settings.text())},
      {"verdict", nullptr},
      {"reason", nullptr},
      {"avoided_by", nullptr},
      {"device", nullptr},
      {"checks", Json::array()},
      {"driver_calls", Json::array()}};
  const Verdict verdict = fill_in(options, report, start + kTimeForAll);
  report["verdict"] = std::array{"sound", "failed", "no_gpu"}.at(static_cast<std::size_t>(verdict));
  report["seconds"] = std::chrono::duration<double>(Clock::now() - start).count();
  return {verdict, options.json ? report.dump(2) + "\n" : report_text(report, options.colour)};
}

}  // namespace tally::doctor
