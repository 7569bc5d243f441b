#include "adapters/exit_report.h"

#include <fcntl.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "adapters/process_allocator.h"
#include "base/attempt.h"
#include "base/descriptor.h"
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
  std::string path;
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

std::string report_line(Device device, const Tally& tally) {
  const char* const rank = std::getenv("RANK");
  std::string line =
      concat("tallyalloc: process ", getpid(), rank ? concat(" (rank ", printable(rank), ")") : "",
             ", ", to_string(device), ": peak ", format_bytes(tally.peak_requested), " of ",
             format_bytes(tally.peak_reserved), " reserved");
  // Paused and overflowed blocks count as requested, but take nothing that is reserved.
  if (tally.peak_reserved > 0 && tally.peak_requested <= tally.peak_reserved &&
      tally.peak_overflowed == 0) {
    const double share =
        static_cast<double>(tally.peak_requested) / static_cast<double>(tally.peak_reserved);
    line += concat(", efficiency ", fixed(100 * share, 1), "%");
  }
  if (tally.peak_overflowed > 0) {
    line += concat(", up to ", format_bytes(tally.peak_overflowed), " overflowed to host memory");
  }
  line += concat(", ", count_of(tally.releases, "release"));
  if (tally.out_of_memory_errors > 0) {
    line += concat(", ", count_of(tally.out_of_memory_errors, "out-of-memory error"));
  }
  return line + "\n";
}

// In one write, so that the lines of processes that end together do not mix.
void write_report(const Ending& state) {
  std::string text;
  for (const auto& [device, tally] : process_allocator().ledger().whole_run().devices) {
    const bool used = tally.allocations + tally.out_of_memory_errors > 0;
    if (used && !state.inherited.devices.contains(device)) text += report_line(device, tally);
  }
  const Descriptor file(open(state.path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
  for (const int target : {file.number(), STDERR_FILENO}) {
    if (write(target, text.data(), text.size()) == static_cast<ssize_t>(text.size())) return;
  }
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

void ask_for_exit_report(const std::string& path) {
  process_allocator();
  Ending& state = ending();
  const MutexLock lock(state.mutex);
  state.path = path;
  state.asked = true;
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
    if (state.asked) write_report(state);
  });
}

}  // namespace tally
