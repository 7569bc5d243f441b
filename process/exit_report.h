// What the process tells of itself: its board while it runs, a trace if it runs out of memory, and
// a line for each device when it ends. It has no signal handler: after a signal, the launcher
// takes those lines from the board.
#pragma once

#include <string>
#include <vector>

#include "allocator/allocator.h"

namespace tally {

// What the settings `top` and `oom_reports` need of Hosting.
void start_watching(Allocator& allocator, Device device, const Settings& settings);
void note_out_of_memory(Allocator& allocator, const Request& request, const Shortage& shortage);
void stop_watching(Allocator& allocator);

/// Names the process-wide allocator, which is never destroyed.
void finish_at_exit(Allocator& allocator);

/// From now on the process prints its closing lines on standard error, unless a launcher will.
void ask_for_exit_report();

/// The trace of each allocator's latest out-of-memory error, for a caller that will explain them to
/// the user. Empty if a launcher will.
std::vector<std::string> take_failure_traces();

/// Completes the traces and makes the report. Only the first call does anything.
void finish_process() noexcept;

}  // namespace tally
