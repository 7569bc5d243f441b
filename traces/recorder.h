// Writes what the program asks of the allocator as a trace (docs/traces.md).
//
// As an observer it only adds lines to a buffer, because a device's lock is held then. A timer
// writes them to the file, so a job that is killed loses a quarter of a second at most. If the
// buffer fills up before that, the Allocator has it written, with no lock held. Locks: the file's,
// and then the buffer's.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

#include "accounting/memory_event.h"
#include "allocator/hosting.h"
#include "base/device_locks.h"
#include "base/timer.h"
#include "traces/trace_file.h"
#include "traces/trace_lines.h"

namespace tally {

class Recorder final : public TraceSink {
 public:
  /// See TraceFile. `pages` is the mode of the first device.
  Recorder(std::string_view pattern, bool pages);
  ~Recorder() override;

  void observe(const MemoryEvent& event) noexcept override;

  void write() noexcept override;
  void finish() noexcept override;
  void after_fork() noexcept override;

 private:
  std::optional<Nanos> run_timer_step();

  Mutex file_mutex_;
  TraceFile file_ TALLY_GUARDED_BY(file_mutex_);
  std::string being_written_ TALLY_GUARDED_BY(file_mutex_);

  std::atomic<bool> ended_ = false;  // by a failure, or by a fork
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  Mutex buffer_mutex_;
  std::string buffer_ TALLY_GUARDED_BY(buffer_mutex_);
  bool finished_ TALLY_GUARDED_BY(buffer_mutex_) = false;
  bool timer_awake_ TALLY_GUARDED_BY(buffer_mutex_) = false;
  TraceLines lines_ TALLY_GUARDED_BY(buffer_mutex_);
  std::optional<Timer> timer_{[this] { return run_timer_step(); }};
};

/// For Hosting::open_trace.
std::unique_ptr<TraceSink> open_trace(std::string_view pattern, bool pages);

}  // namespace tally
