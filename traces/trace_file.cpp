#include "traces/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/job.h"
#include "base/text.h"

namespace tally {
namespace {

std::string expand(std::string_view pattern) {
  std::string path;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view code = pattern.substr(i, 2);
    if (code == "%p") {
      path += concat(getpid());
    } else if (code == "%r") {
      path += concat(job_rank().value_or(0));
    } else {
      path += pattern[i];
      if (code != "%%") continue;
    }
    ++i;
  }
  return path;
}

/// A write past `ulimit -f`, or into a pipe that nobody reads, also raises a signal that would end
/// the job. Gives the bytes written, or minus the error number.
ssize_t write_without_signals(int file, std::string_view bytes) {
  sigset_t fatal;
  sigset_t before;
  sigemptyset(&fatal);
  for (const int signal : {SIGPIPE, SIGXFSZ}) sigaddset(&fatal, signal);
  pthread_sigmask(SIG_BLOCK, &fatal, &before);
  const ssize_t count = TEMP_FAILURE_RETRY(write(file, bytes.data(), bytes.size()));
  const int error = count < 0 ? errno : ENOSPC;
  // A write that is cut short can raise one too. Those that the job has blocked are left to it.
  for (const int signal : {SIGPIPE, SIGXFSZ}) {
    if (sigismember(&before, signal) == 1) sigdelset(&fatal, signal);
  }
  constexpr timespec kNow{};
  if (count < std::ssize(bytes)) sigtimedwait(&fatal, nullptr, &kNow);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return count > 0 ? count : -error;
}

}  // namespace

TraceFile::TraceFile(std::string_view pattern) : quoted_path_(quote(expand(pattern))) {
  const std::string path = expand(pattern);
  const auto refuse = [this](std::string_view cause) {
    close();
    throw Error(Errc::kBadSetting, "trace: cannot write ", quoted_path_, ": ", cause);
  };
  file_ = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  struct stat status{};
  if (file_ < 0 || fstat(file_, &status) != 0) refuse(std::generic_category().message(errno));
  if (S_ISREG(status.st_mode)) {
    // The file is emptied only once it is ours. Where a file system has no locks, it goes
    // unguarded.
    if (flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      refuse(
          "another allocator is recording to it; give each instance a file of its own, and each "
          "process too, with %p or %r in the name");
    }
    if (ftruncate(file_, 0) != 0) refuse(std::generic_category().message(errno));
  }
}

void TraceFile::write(std::string_view lines) noexcept {
  for (std::string_view rest = lines; is_open() && !rest.empty();) {
    const ssize_t count = write_without_signals(file_, rest);
    if (count < 0) return give_up(static_cast<int>(-count));
    rest.remove_prefix(static_cast<std::size_t>(count));
  }
  written_ += lines.size();
}

void TraceFile::give_up(int error_number) noexcept {
  if (!is_open()) return;
  const bool whole = ftruncate(file_, static_cast<off_t>(written_)) == 0;
  close();
  std::array<char, 128> cause{};
  std::array<char, 640> message{};
  std::snprintf(message.data(), message.size(), "tallyalloc: the trace %s ends here%s: %s\n",
                quoted_path_.c_str(), whole ? "" : ", perhaps in mid-line",
                strerror_r(error_number, cause.data(), cause.size()));
  write_without_signals(STDERR_FILENO, message.data());
}

void TraceFile::close() noexcept {
  if (file_ >= 0) ::close(file_);
  file_ = -1;
}

}  // namespace tally
