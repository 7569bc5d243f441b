// Writes what the program asks of the allocator as a trace (docs/traces.md).
//
// As an observer it only adds lines to a buffer, because a device's lock is held then. They go to
// the file in write_if_due(), which the Allocator calls with no lock held. A timer writes those
// that would otherwise wait, so a job that is killed loses a quarter of a second at most. Locks:
// the file's, and then the buffer's. Only the buffer's is taken inside a device lock.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

#include "accounting/memory_event.h"
#include "allocator/timer.h"
#include "allocator/trace_file.h"
#include "allocator/trace_lines.h"
#include "base/device_locks.h"

namespace tally {

class Recorder final : public Observer {
 public:
  /// See TraceFile. `pages` is the mode of the first device.
  Recorder(std::string_view pattern, bool pages);
  ~Recorder() override;

  void observe(const MemoryEvent& event) noexcept override;

  void write_if_due() noexcept TALLY_EXCLUDES(device_lock) {
    if (write_due_.load(std::memory_order_relaxed)) write_and_wake_timer();
  }
  void write() noexcept TALLY_EXCLUDES(device_lock);
  /// Writes out what is buffered, and from now on each line at once.
  void finish() noexcept;

  /// Called in a forked child. The file is the parent's.
  void after_fork() noexcept;

 private:
  void write_and_wake_timer() noexcept;
  std::optional<Nanos> run_timer_step();

  Mutex file_mutex_;
  TraceFile file_ TALLY_GUARDED_BY(file_mutex_);
  std::string being_written_ TALLY_GUARDED_BY(file_mutex_);

  std::atomic<bool> write_due_ = false;
  std::atomic<bool> ended_ = false;  // by a failure, or by a fork
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  Mutex buffer_mutex_;
  std::string buffer_ TALLY_GUARDED_BY(buffer_mutex_);
  bool finished_ TALLY_GUARDED_BY(buffer_mutex_) = false;
  bool timer_awake_ TALLY_GUARDED_BY(buffer_mutex_) = false;
  TraceLines lines_ TALLY_GUARDED_BY(buffer_mutex_);
  std::optional<Timer> timer_{[this] { return run_timer_step(); }};
};

}  // namespace tally
