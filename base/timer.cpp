#include "base/timer.h"

#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/attempt.h"
#include "base/mutex.h"
#include "base/service_thread.h"

namespace tally {
namespace {

using namespace std::chrono_literals;

constexpr Nanos kFirstDelay = 250ms;

}  // namespace

/// Counts the calls that are under way, so that they can be stopped.
class Timer::Gate {
 public:
  bool enter() {
    ++inside_;
    if (!closed_) return true;
    leave();
    return false;
  }
  void leave() {
    if (--inside_ == 0 && closed_) inside_.notify_all();
  }
  void close() {
    closed_ = true;
    while (const int count = inside_) inside_.wait(count);
  }
  void after_fork() { inside_ = 0; }

 private:
  std::atomic<int> inside_ = 0;
  std::atomic<bool> closed_ = false;
};

class Timer::Shared {
 public:
  explicit Shared(Step step) : step_(std::move(step)) {}

  Gate gate;
  static constinit inline Gate exit_gate;

  /// Says whether a thread has to be started.
  bool note_wake() {
    const MutexLock lock(mutex_);
    woken_ = true;
    return !std::exchange(running_, true);
  }

  void run() {
    for (std::optional<Nanos> delay = kFirstDelay; delay || woken_meanwhile();) {
      std::this_thread::sleep_for(delay.value_or(kFirstDelay));
      if (!exit_gate.enter()) return;
      const bool open = gate.enter();
      if (open) {
        if (!attempt([&] { delay = step_(); })) delay = kFirstDelay;
        gate.leave();
      }
      exit_gate.leave();
      if (!open) return;
    }
  }

  void note_no_thread() {
    const MutexLock lock(mutex_);
    running_ = false;
  }

 private:
  bool woken_meanwhile() {
    const MutexLock lock(mutex_);
    running_ = std::exchange(woken_, false);
    return running_;
  }

  const Step step_;
  Mutex mutex_;
  bool running_ TALLY_GUARDED_BY(mutex_) = false;
  bool woken_ TALLY_GUARDED_BY(mutex_) = false;
  ForkGuard::Entry in_child_{[this] {
    gate.after_fork();
    exit_gate.after_fork();
    note_no_thread();
  }};
};

Timer::Timer(Step step) : shared_(std::make_shared<Shared>(std::move(step))) {}

Timer::~Timer() {
  shared_->gate.close();
}

void Timer::wake() {
  if (!shared_->note_wake()) return;
  // Exit handlers run last to first. The driver is in use by now, so its own come after this one.
  static std::atomic_flag registered;
  if (!registered.test_and_set()) std::atexit([] { Shared::exit_gate.close(); });
  try {
    start_service_thread("tallyalloc-idle", [shared = shared_] { shared->run(); });
  } catch (...) {
    shared_->note_no_thread();
    throw;
  }
}

}  // namespace tally
