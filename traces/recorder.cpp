#include "traces/recorder.h"

#include <pthread.h>

#include <cerrno>
#include <utility>

#include "base/attempt.h"

namespace tally {
namespace {

constexpr std::size_t kBufferSize = 64 * kKiB;
constexpr Nanos kWritePeriod = std::chrono::milliseconds(250);

}  // namespace

Recorder::Recorder(std::string_view pattern, bool pages) : file_(pattern) {
  file_.write(trace_header(pages));
}

Recorder::~Recorder() {
  timer_.reset();
  write();
}

void Recorder::observe(const MemoryEvent& event) noexcept {
  bool at_once = false;
  {
    const MutexLock lock(buffer_mutex_);
    if (ended_) return;
    const Nanos time = std::chrono::steady_clock::now() - start_;
    const auto add = [&]() TALLY_REQUIRES(buffer_mutex_) {
      lines_.add(event, time, pthread_self(), buffer_);
    };
    if (!attempt(add)) ended_ = true;
    // The first line after a quiet time is written at once, and the timer writes those that follow.
    if (ended_ || !timer_awake_ || buffer_.size() >= kBufferSize) is_full = true;
    if (!timer_awake_ && !finished_) timer_awake_ = attempt([this] { timer_->wake(); });
    // No timer will come: the process is ending, or has no thread to spare.
    at_once = finished_ || !timer_awake_;
  }
  if (at_once) write();
}

std::optional<Nanos> Recorder::run_timer_step() {
  {
    const MutexLock lock(buffer_mutex_);
    timer_awake_ = !buffer_.empty();
    if (!timer_awake_) return {};
  }
  write();
  return kWritePeriod;
}

void Recorder::write() noexcept {
  const MutexLock writing(file_mutex_);
  bool ended = false;
  {
    const MutexLock lock(buffer_mutex_);
    being_written_.swap(buffer_);
    is_full = false;
    ended = ended_;
  }
  file_.write(being_written_);
  being_written_.clear();
  // If the trace has ended with its file still open, the host had no memory for a line.
  if (ended) file_.give_up(ENOMEM);
  if (!file_.is_open()) ended_ = true;
}

void Recorder::finish() noexcept {
  {
    const MutexLock lock(buffer_mutex_);
    finished_ = true;
  }
  write();
}

void Recorder::after_fork() noexcept {
  const MutexLock writing(file_mutex_);
  file_.close();
  ended_ = true;
}

std::unique_ptr<TraceSink> open_trace(std::string_view pattern, bool pages) {
  return std::make_unique<Recorder>(pattern, pages);
}

}  // namespace tally
