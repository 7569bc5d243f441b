// The file that a trace is recorded to. The job matters more than its trace: once the file is open,
// a failure ends the trace with a message, and neither throws nor raises a signal.
// Not thread-safe.
#pragma once

#include <string>
#include <string_view>

#include "base/bytes.h"

namespace tally {

class TraceFile {
 public:
  /// In `pattern`, %p is the process id, %r the rank and %% a percent sign. Throws
  /// Errc::kBadSetting.
  explicit TraceFile(std::string_view pattern);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { close(); }

  bool is_open() const { return file_ >= 0; }
  /// Takes whole lines. Does nothing once the file is closed.
  void write(std::string_view lines) noexcept;
  /// Cuts the file back to whole lines, closes it, and tells the user why. Takes no memory, as that
  /// may be what has run out.
  void give_up(int error_number) noexcept;
  void close() noexcept;

 private:
  const std::string quoted_path_;
  int file_ = -1;
  Bytes written_ = 0;
};

}  // namespace tally
