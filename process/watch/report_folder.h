// The folder of the setting `oom_reports`: what a report is called there, and which ones stay.
// Processes of many jobs and hosts may share it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace tally {

/// out-of-memory-HOST-PID.csv, or in a distributed job out-of-memory-rankN-HOST-PID-jobMARK.csv.
/// The number of an allocator other than the process-wide one follows the PID.
std::string report_name(std::uint64_t instance);

/// Keeps this job's first report, the latest of each of its ranks, and the newest 32 others. A
/// search that starts a process for each try must not fill the disk.
void remove_old_reports(const std::filesystem::path& folder);

}  // namespace tally
