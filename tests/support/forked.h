// Asks a question in a forked child.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

namespace tally::test {

/// False also if the child crashes or hangs.
template <typename Condition>
bool holds_in_child(Condition condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace tally::test
