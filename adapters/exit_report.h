// The end of a process: completing its trace, and the report that `tallyalloc run` asks for.
// Lock: its own, before the allocator's.
#pragma once

#include <string>

namespace tally {

/// At the end, a line for each device is added to the file at `path`, or failing that written to
/// standard error. A forked child leaves out the devices that its parent had opened.
void ask_for_exit_report(const std::string& path);

/// If a report was asked for and nobody handles SIGTERM, lets that signal finish the process first.
void watch_for_termination();

/// Runs at exit, and can be called by a process that will end without that. Acts once.
void finish_process() noexcept;

}  // namespace tally
