// Writes what the program asks of the allocator as a trace of format version 3 (docs/traces.md).
//
// As an observer it only adds lines to a buffer, because a device's lock is held then. They go to
// the file in write_if_due(), which the Allocator calls with no lock held.
// Locks: the file's, and then the buffer's. Only the buffer's is taken inside a device lock.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>

#include "accounting/memory_event.h"
#include "allocator/trace_file.h"
#include "base/device_locks.h"

namespace tally {

inline constexpr std::string_view kTraceMark = "# tallyalloc trace ";
inline constexpr int kTraceVersion = 3;

class Recorder final : public Observer {
 public:
  /// See TraceFile.
  explicit Recorder(std::string_view pattern);
  ~Recorder() override;

  void observe(const MemoryEvent& event) noexcept override;

  void write_if_due() noexcept TALLY_EXCLUDES(device_lock) {
    if (write_due_.load(std::memory_order_relaxed)) write();
  }
  /// Writes out what is buffered, and from now on each line at once.
  void finish() noexcept;

  /// Called in a forked child. The file is the parent's.
  void after_fork() noexcept;

 private:
  void add_line_for(const MemoryEvent& event) TALLY_REQUIRES(buffer_mutex_);
  void add_line(std::string_view op, const std::string& id_size_stream, const MemoryEvent& event)
      TALLY_REQUIRES(buffer_mutex_);
  std::size_t number_of(std::uintptr_t stream) TALLY_REQUIRES(buffer_mutex_);
  void write() noexcept;

  Mutex file_mutex_;
  TraceFile file_ TALLY_GUARDED_BY(file_mutex_);
  std::string being_written_ TALLY_GUARDED_BY(file_mutex_);

  std::atomic<bool> write_due_ = false;
  std::atomic<bool> ended_ = false;  // by a failure, or by a fork
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  Mutex buffer_mutex_;
  std::string buffer_ TALLY_GUARDED_BY(buffer_mutex_);
  bool finished_ TALLY_GUARDED_BY(buffer_mutex_) = false;
  std::uint64_t last_id_ TALLY_GUARDED_BY(buffer_mutex_) = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> ids_by_address_ TALLY_GUARDED_BY(buffer_mutex_);
  std::unordered_map<std::uintptr_t, std::size_t> streams_ TALLY_GUARDED_BY(buffer_mutex_){{0, 0}};
  std::unordered_map<std::thread::id, std::size_t> threads_ TALLY_GUARDED_BY(buffer_mutex_);
};

}  // namespace tally
