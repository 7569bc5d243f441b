#include "process/watch/report_folder.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <vector>

#include "base/job.h"
#include "base/text.h"
#include "traces/format.h"

namespace tally {
namespace {

constexpr std::string_view kReportPrefix = "out-of-memory-";
constexpr std::size_t kMostOtherReports = 32;

std::string ending_of_own_job() {
  return concat("-job", job_mark(), ".csv");
}

}  // namespace

std::string report_name(std::uint64_t instance) {
  const std::optional<std::uint64_t> rank = job_rank();
  std::string host = trace_cell(host_name().data());
  std::ranges::replace(host, '/', '_');
  return concat(kReportPrefix, rank ? concat("rank", *rank, "-") : "", host, "-", getpid(),
                instance > 0 ? concat("-", instance) : "", rank ? ending_of_own_job() : ".csv");
}

void remove_old_reports(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::error_code gone;
  std::vector<std::pair<fs::file_time_type, std::string>> reports;
  for (const fs::directory_entry& it : fs::directory_iterator(folder)) {
    const std::string name = it.path().filename();
    if (name.starts_with(kReportPrefix) && name.ends_with(".csv"))
      reports.emplace_back(it.last_write_time(gone), name);
  }
  std::ranges::sort(reports, std::greater());
  const std::string ending = ending_of_own_job();
  const auto first = std::find_if(reports.rbegin(), reports.rend(),
                                  [&](const auto& it) { return it.second.ends_with(ending); });
  std::set<std::string> ranks;
  std::size_t others = 0;
  for (const auto& [time, name] : reports) {
    const bool stays = name.ends_with(ending) &&
                       (ranks.insert(name.substr(0, name.find('-', kReportPrefix.size()))).second ||
                        name == first->second);
    if (stays || ++others <= kMostOtherReports) continue;
    fs::remove(folder / name, gone);
    fs::remove((folder / name).replace_extension(".html"), gone);
  }
}

}  // namespace tally
