#include "process/exit_report.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <utility>

#include "base/attempt.h"
#include "base/mutex.h"
#include "base/text.h"
#include "process/process_allocator.h"
#include "process/watch/failure_traces.h"
#include "process/watch/publisher.h"

namespace tally {
namespace {

struct Ending;
void after_fork_in_child(Ending& state);

struct Ending {
  Mutex mutex;
  std::atomic<bool> asked = false;
  Publisher publisher{process_allocator()};
  std::atomic<FailureTraces*> failures = nullptr;
  Snapshot inherited;
  bool finished = false;
  ForkGuard::Entry after_fork{[this] { after_fork_in_child(*this); }};
};

Ending& ending() {
  static auto* const instance = new Ending;
  return *instance;
}

// In one write, so that the lines of processes that end together do not mix.
void write_report(const Ending& state) {
  std::string text;
  for (const auto& [device, figures] : process_allocator().ledger.whole_run()) {
    if (!state.inherited.devices.contains(device))
      text += closing_line(getpid(), own_role(), device, figures);
  }
  std::fputs(text.c_str(), stderr);
}

void after_fork_in_child(Ending& state) {
  if (!state.asked) return;
  state.finished = false;
  attempt([&] { state.inherited = process_allocator().ledger.snapshot(); });
}

}  // namespace

void start_watching(Device device, const Settings& settings) {
  if (!settings.top && settings.oom_reports.empty()) return;
  Ending& state = ending();
  if (settings.top) state.publisher.add(device);
  if (settings.oom_reports.empty() || state.failures != nullptr) return;
  state.failures = new FailureTraces(
      process_allocator(), settings.oom_reports,
      [&state](std::string_view path) { state.publisher.set_failure_trace(path); });
}

void note_out_of_memory(const Request& request, const Shortage& shortage) {
  if (FailureTraces* const failures = ending().failures) failures->note(request, shortage);
}

void ask_for_exit_report() {
  ending().asked = true;
}

std::string take_failure_trace() {
  Ending& state = ending();
  FailureTraces* const failures = state.failures;
  const std::string path = failures != nullptr ? failures->take_path() : "";
  return state.publisher.has_launcher() ? "" : path;
}

void finish_process() noexcept {
  attempt([] {
    Ending& state = ending();
    const MutexLock lock(state.mutex);
    if (std::exchange(state.finished, true)) return;
    process_allocator().finish();
    if (const std::string path = take_failure_trace(); !path.empty()) {
      tell_user(
          concat("`tallyalloc explain` says why memory ran out, from the trace ", printable(path)));
    }
    state.publisher.finish();
    if (state.asked && !state.publisher.has_launcher()) write_report(state);
  });
}

}  // namespace tally
