// Compares the reports of one job's processes, and finds the one that failed first.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "command/analysis/explain.h"

namespace tally {

/// The little that is kept of each trace, so that only one has to be in memory.
struct RankReport {
  RankReport(std::string file, const Trace& trace);

  std::string path;
  std::string host;
  std::string job;
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> pid;
  bool is_worker = false;
  std::chrono::microseconds time{};  ///< Since 1970, by its own host's clock.
  std::optional<Bytes> request;      ///< That failed.
  Bytes live = 0;                    ///< At that moment, or else at the peak.
  Bytes outside = 0;
  std::string holder;
};

/// The traces in a folder, by name. Throws if it has none.
std::vector<std::string> traces_in(const std::string& folder);

/// A folder collects the reports of many jobs. Leaves those of the latest.
void keep_latest_job(std::vector<RankReport>& reports);

/// Those that failed come first, in order of time, and then the others, from the fullest down.
void sort_by_blame(std::vector<RankReport>& reports);

/// Adds to the explanation of the first report who that is, and how the others differ.
void add_ranks(const std::vector<RankReport>& reports, Explanation& explanation);

}  // namespace tally
