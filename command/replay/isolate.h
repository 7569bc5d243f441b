// Runs a replay in a child process, which gets a fresh driver and fresh libraries, and may crash.
#pragma once

#include <functional>

#include "command/replay/replay.h"

namespace tally {

/// Gives what `work` returns, and throws what it throws as an Error. What it prints goes to
/// standard error. The calling process has one thread, and has not started CUDA.
ReplayResult isolate(const std::function<ReplayResult()>& work);

}  // namespace tally
