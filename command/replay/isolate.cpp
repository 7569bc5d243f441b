#include "command/replay/isolate.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/text.h"

namespace tally {
namespace {

/// What the child leaves for its parent, in a file that both have open.
struct Letter {
  ReplayResult result;
  bool out_of_memory = false;
  std::optional<Errc> error;
  std::string message;  // of either

  /// `move` reads or writes an array, as fread and fwrite do. False if it came short.
  template <typename Move>
  bool transfer(std::FILE* file, Move move) {
    const auto one = [&](auto& value) { return move(&value, sizeof value, 1, file) == 1; };
    const auto many = [&](auto& list) {
      std::size_t size = list.size();
      if (!one(size)) return false;
      list.resize(size);
      return size == 0 || move(list.data(), sizeof list[0], size, file) == size;
    };
    ReplayFigures figures = result;
    const bool whole = one(figures) && one(out_of_memory) && one(error) && many(message) &&
                       many(result.trace) && many(result.backend) && one(result.history.peak) &&
                       many(result.history.changes) && one(result.layout.bytes) &&
                       many(result.layout.spans);
    static_cast<ReplayFigures&>(result) = figures;
    return whole;
  }
};

[[noreturn]] void run_child(const std::function<ReplayResult()>& work, std::FILE* file) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  Letter letter;
  try {
    letter.result = work();
    letter.out_of_memory = letter.result.out_of_memory.has_value();
    letter.message = letter.result.out_of_memory.value_or("");
  } catch (const Error& error) {
    letter = {.error = error.code(), .message = error.what()};
  } catch (const std::bad_alloc&) {
    letter = {.error = Errc::kDriver, .message = std::string(kOutOfHostMemory)};
  } catch (const std::exception& error) {
    letter = {.error = Errc::kDriver, .message = error.what()};
  } catch (...) {
    letter = {.error = Errc::kDriver, .message = "it threw something that is no std::exception"};
  }
  std::exit(letter.transfer(file, std::fwrite) && std::fflush(file) == 0 ? 0 : 1);
}

}  // namespace

ReplayResult isolate(const std::function<ReplayResult()>& work) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(
      fdopen(memfd_create("replay", MFD_CLOEXEC), "w+"), std::fclose);
  std::fflush(nullptr);
  const pid_t child = file ? fork() : -1;
  if (child < 0) throw Error(Errc::kDriver, "cannot start a process: ", std::strerror(errno));
  if (child == 0) run_child(work, file.get());
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;

  Letter letter;
  if (std::fseek(file.get(), 0, SEEK_SET) != 0 || !letter.transfer(file.get(), std::fread)) {
    throw Error(Errc::kDriver,
                WIFSIGNALED(status)
                    ? concat("it crashed: ", strsignal(WTERMSIG(status)))
                    : concat("it ended the process with status ", WEXITSTATUS(status)));
  }
  if (letter.error) throw Error(*letter.error, letter.message);
  if (letter.out_of_memory) letter.result.out_of_memory = letter.message;
  return std::move(letter.result);
}

}  // namespace tally
