// Errors that the library tolerates, because the step that failed can be left out or tried again
// later. Each one is counted, and printed if the `log` setting is on.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <source_location>

#include "base/annotations.h"
#include "base/error.h"

namespace tally {

/// Needs no memory and takes none of our locks.
void note_tolerated_error(const std::exception& error,
                          std::source_location where = std::source_location::current()) noexcept;

/// How many there have been in this process.
std::uint64_t tolerated_errors();

/// Tolerated errors are printed on standard error while any object of this class exists.
class ToleratedErrorLog {
 public:
  ToleratedErrorLog();
  ToleratedErrorLog(const ToleratedErrorLog&) = delete;
  ToleratedErrorLog& operator=(const ToleratedErrorLog&) = delete;
  ~ToleratedErrorLog();
};

/// Runs `step`. If that fails for lack of memory, gives the message. Other errors are thrown.
template <typename Step>
std::optional<std::string> runs_out(Step&& step) TALLY_NO_LOCK_ANALYSIS {
  try {
    step();
    return {};
  } catch (const Error& error) {
    if (error.code() != Errc::kOutOfMemory) throw;
    return error.what();
  }
}

/// Runs `step`, and tolerates any error that it throws. Says whether it worked.
template <typename Step>
bool attempt(Step&& step,
             std::source_location where = std::source_location::current()) TALLY_NO_LOCK_ANALYSIS {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    note_tolerated_error(error, where);
    return false;
  }
}

}  // namespace tally
