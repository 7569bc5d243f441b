#include "process/watch/board.h"

#include <unistd.h>

#include <cstdlib>

#include "base/job.h"
#include "base/text.h"

namespace tally {

Role own_role() {
  const std::optional<std::uint64_t> rank = job_rank();
  if (!rank) return {getpid(), host_name().data()};
  const char* const mark = std::getenv("TALLYALLOC_RANK_OWNER");
  const std::string_view owner = mark != nullptr ? mark : "";
  const std::size_t blank = owner.find(' ');
  const bool same_rank =
      blank != owner.npos && owner.substr(blank).starts_with(concat(" ", *rank, " "));
  return {getpid(), host_name().data(), concat(*rank),
          same_rank && owner.substr(0, blank) != concat(getpid())};
}

std::string closing_line(const Role& role, std::string_view device, const Mirror& figures) {
  const Tally& tally = figures.tally;
  if (tally.allocations + tally.out_of_memory_errors == 0) return "";
  std::string line = concat("tallyalloc: process ", role.pid);
  if (!role.rank.empty()) {
    line += concat(role.is_worker ? " (worker of rank " : " (rank ", printable(role.rank), ")");
  }
  line += concat(", ", device, ": peak ", format_bytes(tally.peak_requested), " of ",
                 format_bytes(tally.peak_reserved), " reserved");
  // Paused and overflowed blocks count as requested, but take nothing that is reserved.
  if (tally.peak_overflowed > 0) {
    line += concat(", up to ", format_bytes(tally.peak_overflowed), " overflowed to host memory");
  } else if (tally.peak_reserved > 0 && tally.peak_requested <= tally.peak_reserved) {
    const double share =
        static_cast<double>(tally.peak_requested) / static_cast<double>(tally.peak_reserved);
    line += concat(", efficiency ", fixed(100 * share, 1), "%");
  }
  line += concat(", ", count_of(tally.releases, "release"));
  if (figures.given_to_others > 0)
    line += concat(", ", format_bytes(figures.given_to_others), " given back for others");
  if (tally.out_of_memory_errors > 0) {
    line += concat(", ", count_of(tally.out_of_memory_errors, "out-of-memory error"));
  }
  if (const std::string_view names = figures.paused_names.get(); !names.empty()) {
    line += concat(". Still paused, and so not to be touched: ", printable(names));
  }
  return concat(line, role.rank.empty() ? "" : concat(" [on ", printable(role.host), "]"), "\n");
}

}  // namespace tally
