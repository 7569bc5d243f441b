#include "process/exit_report.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/attempt.h"
#include "process/watch/failure_traces.h"
#include "process/watch/publisher.h"

namespace tally {
namespace {

/// Lock: its own, which comes after an allocator's configuration and before the publisher's.
class Watchers {
 public:
  /// Never destroyed: frees arrive during exit.
  static Watchers& instance() {
    static auto* const all = new Watchers;
    return *all;
  }

  void start(Allocator& allocator, Device device, const Settings& settings) {
    const MutexLock lock(mutex_);
    const auto [entry, added] = watched_.try_emplace(&allocator);
    Watched& it = entry->second;
    if (added && &allocator != process_wide) it.instance = ++instances_;
    if (settings.top) publisher_.add(allocator, it.instance, device);
    if (settings.oom_reports.empty() || it.failures != nullptr) return;
    it.failures = std::make_shared<FailureTraces>(
        allocator, it.instance, settings.oom_reports,
        [this](std::string_view path) { publisher_.set_failure_trace(path); });
  }

  std::shared_ptr<FailureTraces> failures_of(Allocator& allocator) {
    const MutexLock lock(mutex_);
    const auto found = watched_.find(&allocator);
    return found != watched_.end() ? found->second.failures : nullptr;
  }

  void stop(Allocator& allocator) {
    const MutexLock lock(mutex_);
    const auto ended = watched_.extract(&allocator);
    if (!ended) return;
    publisher_.remove(allocator);
    collect_trace(ended.mapped());
  }

  std::vector<std::string> take_traces() {
    const MutexLock lock(mutex_);
    for (const auto& [allocator, it] : watched_) collect_trace(it);
    if (publisher_.has_launcher()) traces_.clear();
    return std::exchange(traces_, {});
  }

  void finish() {
    if (finished_.exchange(true)) return;
    const Allocator* const shared = process_wide;
    if (shared != nullptr) shared->finish();
    for (const std::string& path : take_traces()) {
      tell_user(
          concat("`tallyalloc explain` says why memory ran out, from the trace ", printable(path)));
    }
    publisher_.finish();
    if (asked && shared != nullptr && !publisher_.has_launcher()) write_report(*shared);
  }

  std::atomic<const Allocator*> process_wide = nullptr;
  std::atomic<bool> asked = false;

 private:
  struct Watched {
    std::uint64_t instance = 0;
    std::shared_ptr<FailureTraces> failures;
  };

  Watchers() { std::atexit(finish_process); }

  void collect_trace(const Watched& it) TALLY_REQUIRES(mutex_) {
    if (std::string path = it.failures != nullptr ? it.failures->take_path() : ""; !path.empty())
      traces_.push_back(std::move(path));
  }

  // In one write, so that the lines of processes that end together do not mix.
  void write_report(const Allocator& allocator) const {
    std::string text;
    for (const auto& [device, figures] : allocator.ledger.whole_run()) {
      if (!inherited_.devices.contains(device))
        text += closing_line(own_role(), to_string(device), figures);
    }
    std::fputs(text.c_str(), stderr);
  }

  void after_fork() TALLY_NO_LOCK_ANALYSIS {
    traces_.clear();
    if (!asked || process_wide == nullptr) return;
    finished_ = false;
    attempt([this] { inherited_ = process_wide.load()->ledger.snapshot(); });
  }

  Mutex mutex_;
  Publisher publisher_;
  std::map<Allocator*, Watched> watched_ TALLY_GUARDED_BY(mutex_);
  std::uint64_t instances_ TALLY_GUARDED_BY(mutex_) = 0;
  std::vector<std::string> traces_ TALLY_GUARDED_BY(mutex_);
  Snapshot inherited_;
  std::atomic<bool> finished_ = false;
  ForkGuard::Entry in_child_{[this] { after_fork(); }};
};

std::atomic<bool> any_watched = false;

}  // namespace

void start_watching(Allocator& allocator, Device device, const Settings& settings) {
  if (!settings.top && settings.oom_reports.empty()) return;
  any_watched = true;
  Watchers::instance().start(allocator, device, settings);
}

void note_out_of_memory(Allocator& allocator, const Request& request, const Shortage& shortage) {
  if (!any_watched) return;
  if (const auto failures = Watchers::instance().failures_of(allocator))
    failures->note(request, shortage);
}

void stop_watching(Allocator& allocator) {
  if (any_watched) Watchers::instance().stop(allocator);
}

void finish_at_exit(Allocator& allocator) {
  Watchers::instance().process_wide = &allocator;
}

void ask_for_exit_report() {
  Watchers::instance().asked = true;
}

std::vector<std::string> take_failure_traces() {
  return Watchers::instance().take_traces();
}

void finish_process() noexcept {
  attempt([] { Watchers::instance().finish(); });
}

}  // namespace tally
