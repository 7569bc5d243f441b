// Questions from one process's stand-in to another's, for the IPC handles that are plain bytes.
// They travel over an abstract Unix socket, which needs no right to trace the other process and
// leaves no file. Only processes of the same user get an answer.
// Invariant: a process listens from its first IPC handle on; a forked child does not.
// Lock: the caller holds the stand-in's lock. ask() gives it up, so two processes may ask each
// other at once.
#pragma once

#include <cstdint>

#include "tests/stand_in/host.h"

namespace stand_in::detail {

// What an IPC handle holds.
struct Remote {
  std::uint64_t process;
  std::uint64_t object;
};

enum class Question : std::uint64_t { kOpenMemory, kQueryEvent, kFinishEvent, kReplaceEvent };
enum class Status : std::uint8_t { kGone, kPending, kDone };

struct Answer {
  Status status = Status::kGone;
  Descriptor descriptor;
};

// Called on the listening thread, with the lock held.
using Responder = Answer (*)(Question question, std::uint64_t object);

// Returns this process's name.
std::uint64_t listen_with(Responder responder);
bool is_this_process(std::uint64_t process);
Answer ask(const Remote& remote, Question question);

}  // namespace stand_in::detail
