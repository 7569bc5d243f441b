#include "command/analysis/ranks.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/error.h"
#include "command/analysis/notes.h"
#include "command/analysis/profile.h"

namespace tally {
namespace ranks {
namespace {

using namespace std::chrono_literals;

// Two jobs may have the same mark. The ranks of one fail within a collective's time limit, and
// processes with no rank at much the same moment.
constexpr auto kSpreadOfRanks = 30min;
constexpr auto kSpreadOfProcesses = 1min;

/// As in rank3.pickle or snapshot_rank_3.pickle.
std::optional<std::uint64_t> rank_in_name(const std::string& path) {
  const std::string name = lower(std::filesystem::path(path).filename().native());
  const std::size_t word = name.find("rank");
  const std::size_t from = word != name.npos ? name.find_first_not_of("-_", word + 4) : word;
  if (from == name.npos) return {};
  return parse_number<std::uint64_t>(
      name.substr(from, name.find_first_not_of("0123456789", from) - from));
}

std::string short_name(const RankReport& it) {
  if (it.rank) return concat(it.is_worker ? "a worker of rank " : "rank ", *it.rank);
  return it.pid ? concat("process ", *it.pid)
                : printable(std::filesystem::path(it.path).filename().native());
}

std::string seconds_between(const RankReport& first, const RankReport& second) {
  return fixed(std::chrono::duration<double>(second.time - first.time).count(), 2) + " s";
}

std::string describe_spread(const std::vector<RankReport>& reports) {
  const auto [least, most] = std::ranges::minmax_element(reports, {}, &RankReport::live);
  const auto [fewest, crowded] = std::ranges::minmax_element(reports, {}, &RankReport::outside);
  const Bytes notable = most->live / 20;
  std::string text =
      most->live - least->live <= notable
          ? concat("All had about as much live, up to ", format_bytes(most->live), ".")
          : concat("Live memory goes from ", format_bytes(least->live), " on ", short_name(*least),
                   " to ", format_bytes(most->live), " on ", short_name(*most), ".");
  if (crowded->outside - fewest->outside > notable) {
    text +=
        concat(" Others held ", format_bytes(crowded->outside), " beside ", short_name(*crowded),
               ", and ", format_bytes(fewest->outside), " beside ", short_name(*fewest), ".");
  }
  return text;
}

}  // namespace
}  // namespace ranks

RankReport::RankReport(std::string file, const Trace& trace)
    : path(std::move(file)), outside(shares_of(trace).outside()) {
  if (const TraceNote* const process = find_note(trace, "process")) {
    host = printable(process->text);
    pid = process->id;
    time = std::chrono::microseconds(*process->size);
  } else {
    struct stat status{};
    if (stat(path.c_str(), &status) == 0)
      time = std::chrono::seconds(status.st_mtime) +
             std::chrono::microseconds(status.st_mtim.tv_nsec / 1000);
    rank = ranks::rank_in_name(path);
  }
  is_worker = find_note(trace, "worker") != nullptr;
  if (const TraceNote* const role = find_note(trace, is_worker ? "worker" : "rank"))
    std::tie(rank, job) = std::pair(role->id, role->text);
  const FailedRequest* const failure = trace.last_failure();
  if (failure != nullptr) request = failure->request.size;
  const std::vector<Holder> holders =
      find_holders(trace, failure != nullptr ? failure->before : Profile(trace).peak_played);
  for (const Holder& it : holders) live += it.bytes;
  if (!holders.empty()) holder = trace.stacks.stacks[holders[0].stack].site;
}

std::vector<std::string> traces_in(const std::string& folder) {
  constexpr std::array<std::string_view, 5> kEndings{".csv", ".gz", ".json", ".pickle", ".pkl"};
  std::vector<std::string> paths;
  std::error_code error;
  for (const auto& it : std::filesystem::directory_iterator(folder, error)) {
    std::error_code gone;
    const bool is_hidden = it.path().filename().native().starts_with('.');
    if (it.is_regular_file(gone) && !is_hidden &&
        std::ranges::count(kEndings, lower(it.path().extension().native())) > 0)
      paths.push_back(it.path());
  }
  if (paths.empty()) {
    throw Error(Errc::kInvalidArgument, printable(folder), ": ",
                error ? error.message() : "the folder has no report, trace or snapshot");
  }
  std::ranges::sort(paths);
  return paths;
}

void keep_latest_job(std::vector<RankReport>& reports) {
  std::ranges::sort(reports, std::greater(),
                    [](const RankReport& it) { return std::tie(it.time, it.path); });
  std::vector<RankReport> job;
  std::map<std::uint64_t, std::optional<std::uint64_t>> pids;  // by rank
  for (const RankReport& it : reports) {
    if (it.job != reports[0].job || it.rank.has_value() != reports[0].rank.has_value()) continue;
    const bool is_long_before =
        !job.empty() &&
        job.back().time - it.time > (it.rank ? ranks::kSpreadOfRanks : ranks::kSpreadOfProcesses);
    const bool rank_recurs =
        it.rank && !it.is_worker && pids.try_emplace(*it.rank, it.pid).first->second != it.pid;
    if (is_long_before || rank_recurs) break;
    job.push_back(it);
  }
  reports = std::move(job);
}

void sort_by_blame(std::vector<RankReport>& reports) {
  std::ranges::sort(reports, {}, [](const RankReport& it) {
    return std::tuple(
        !it.request,
        it.request ? static_cast<std::uint64_t>(it.time.count()) : kUnlimited - it.live,
        std::string_view(it.path));
  });
}

void add_ranks(const std::vector<RankReport>& reports, Explanation& explanation) {
  const RankReport& first = reports[0];
  const std::string who =
      concat("This is ", ranks::short_name(first), first.host.empty() ? "" : " on ", first.host);
  if (reports.size() == 1) {
    if (first.rank) explanation.findings.push_back(who + ".");
    return;
  }
  const auto failed =
      std::ranges::count_if(reports, [](const RankReport& it) { return it.request.has_value(); });
  explanation.findings.push_back(
      concat(who,
             failed == 0   ? concat(", the fullest of ", reports.size(), ". ")
             : failed == 1 ? concat(", the only one of ", reports.size(), " that ran out. ")
                           : concat(", which failed first of ", failed, ", ",
                                    ranks::seconds_between(first, reports[1]), " before ",
                                    ranks::short_name(reports[1]), ". "),
             ranks::describe_spread(reports)));
  explanation.ranks.push_back(
      {"who", "host", "largest holder", "failed after", "request", "live", "held by others"});
  for (const RankReport& it : reports) {
    explanation.ranks.push_back({ranks::short_name(it), it.host, it.holder,
                                 it.request ? ranks::seconds_between(first, it) : "-",
                                 it.request ? format_bytes(*it.request) : "-",
                                 format_bytes(it.live), format_bytes(it.outside)});
  }
}

}  // namespace tally
