#include "allocator/recorder.h"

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
  file_.write(TraceLines::header(pages));
}

Recorder::~Recorder() {
  timer_.reset();
  write();
}

void Recorder::observe(const MemoryEvent& event) noexcept {
  const MutexLock lock(buffer_mutex_);
  if (ended_) return;
  const Nanos time = std::chrono::steady_clock::now() - start_;
  if (!attempt([&]() TALLY_REQUIRES(buffer_mutex_) {
        lines_.add(event, time, pthread_self(), buffer_);
      })) {
    ended_ = true;
  }
  if (ended_ || finished_ || !timer_awake_ || buffer_.size() >= kBufferSize) write_due_ = true;
}

// Without a thread, each line is written at once.
void Recorder::write_and_wake_timer() noexcept {
  write();
  {
    const MutexLock lock(buffer_mutex_);
    if (ended_ || finished_ || std::exchange(timer_awake_, true)) return;
  }
  if (attempt([this] { timer_->wake(); })) return;
  const MutexLock lock(buffer_mutex_);
  timer_awake_ = false;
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
    write_due_ = false;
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

}  // namespace tally
