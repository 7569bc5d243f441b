#include "base/attempt.h"

#include <atomic>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <string_view>

namespace tally {
namespace {

/// A broken driver fails at every call. So after this many, only the 64th, 128th... are printed.
constexpr std::uint64_t kPrintedInFull = 32;

std::atomic<std::uint64_t> error_count = 0;
std::atomic<std::uint64_t> count_when_log_began = 0;
std::atomic<int> open_logs = 0;

}  // namespace

void note_tolerated_error(const std::exception& error, std::source_location where) noexcept {
  const std::uint64_t number = ++error_count;
  const std::uint64_t in_log = number - count_when_log_began;
  if (open_logs == 0 || (in_log > kPrintedInFull && !std::has_single_bit(in_log))) return;
  const char* const path = where.file_name();
  std::fprintf(stderr, "tallyalloc: recovered from error %" PRIu64 " (%s:%u): %s\n", number,
               path + (std::string_view(path).rfind('/') + 1), where.line(), error.what());
}

std::uint64_t tolerated_errors() {
  return error_count;
}

ToleratedErrorLog::ToleratedErrorLog() {
  if (open_logs++ == 0) count_when_log_began = error_count.load();
}

ToleratedErrorLog::~ToleratedErrorLog() {
  --open_logs;
}

}  // namespace tally
