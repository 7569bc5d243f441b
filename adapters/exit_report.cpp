#include "adapters/exit_report.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <utility>

#include "adapters/process_allocator.h"
#include "adapters/watch/failure_traces.h"
#include "adapters/watch/publisher.h"
#include "base/attempt.h"
#include "base/mutex.h"
#include "base/service_thread.h"
#include "base/text.h"

namespace tally {
namespace {

/// A process that is told to end has to, even if a stuck thread holds the allocator's lock.
constexpr itimerspec kGrace{.it_value{.tv_sec = 2}};

struct Ending;
void after_fork_in_child(Ending& state);

struct Ending {
  Mutex mutex;
  std::atomic<bool> asked = false;
  Publisher publisher{process_allocator()};
  std::atomic<FailureTraces*> failures = nullptr;
  Snapshot inherited;
  bool finished = false;
  std::atomic<bool> watching = false;
  std::atomic<bool> terminating = false;
  sem_t signalled{};
  timer_t deadline{};
  ForkGuard::Entry after_fork{[this] { after_fork_in_child(*this); }};
};

Ending& ending() {
  static auto* const instance = new Ending;
  return *instance;
}

// In one write, so that the lines of processes that end together do not mix.
void write_report(const Ending& state) {
  std::string text;
  for (const auto& [device, tally] : process_allocator().ledger().whole_run().devices) {
    if (!state.inherited.devices.contains(device))
      text += closing_line(getpid(), own_role(), device, tally);
  }
  std::fputs(text.c_str(), stderr);
}

void on_open(Device device, const Settings& settings) {
  if (!settings.top && settings.oom_reports.empty()) return;
  Ending& state = ending();
  if (settings.top) state.publisher.add(device);
  if (settings.oom_reports.empty() || state.failures != nullptr) return;
  state.failures = new FailureTraces(
      process_allocator(), settings.oom_reports,
      [&state](std::string_view path) { state.publisher.set_failure_trace(path); });
}

void on_failure(const Request& request, const Shortage& shortage) {
  if (FailureTraces* const failures = ending().failures) failures->note(request, shortage);
}

// The interrupted thread may hold any lock, so another does the work. The signal often comes more
// than once: from a scheduler, and again from each launcher above the process.
void on_termination(int /*signal*/) {
  if (ending().terminating.exchange(true)) return;
  const int error = errno;
  timer_settime(ending().deadline, 0, &kGrace, nullptr);
  sem_post(&ending().signalled);
  errno = error;
}

bool termination_goes_to(void (*handler)(int)) {
  struct sigaction present{};
  return sigaction(SIGTERM, nullptr, &present) == 0 && present.sa_handler == handler;
}

void after_fork_in_child(Ending& state) {
  if (!state.asked) return;
  state.finished = state.watching = state.terminating = false;
  if (termination_goes_to(on_termination)) std::signal(SIGTERM, SIG_DFL);
  attempt([&] { state.inherited = process_allocator().ledger().snapshot(); });
}

}  // namespace

Allocator::Hooks process_hooks() {
  return {on_open, on_failure};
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

void watch_for_termination() {
  Ending& state = ending();
  if (!state.asked || !termination_goes_to(SIG_DFL) || state.watching.exchange(true)) return;
  sigevent too_late{};
  too_late.sigev_notify = SIGEV_SIGNAL;
  too_late.sigev_signo = SIGKILL;
  if (sem_init(&state.signalled, 0, 0) != 0 ||
      timer_create(CLOCK_MONOTONIC, &too_late, &state.deadline) != 0) {
    return;
  }
  attempt([&] {
    start_service_thread("tallyalloc-term", [&state] {
      while (sem_wait(&state.signalled) != 0) continue;
      finish_process();
      // Otherwise a later handler has passed the signal on to ours, and decides for itself.
      if (termination_goes_to(on_termination)) {
        std::signal(SIGTERM, SIG_DFL);
        kill(getpid(), SIGTERM);
      } else {
        timer_delete(state.deadline);
      }
    });
    struct sigaction action{};
    action.sa_handler = on_termination;
    action.sa_flags = SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
  });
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
