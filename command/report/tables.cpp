#include "command/report/tables.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/text.h"
#include "command/report/figures.h"

namespace tally {
namespace {

std::string percent(double share) {
  return fixed(100 * share, 2) + "%";
}

std::string efficiency_text(const ReplayResult& result) {
  return result.is_empty() ? "-" : percent(result.efficiency());
}

/// Of the results that have one.
template <typename Results>
std::string mean_efficiency(const Results& results) {
  double sum = 0;
  double count = 0;
  for (const ReplayResult& it : results) {
    if (it.is_empty()) continue;
    sum += it.efficiency();
    ++count;
  }
  return count > 0 ? percent(sum / count) : "-";
}

std::string label(const Outcome& outcome) {
  return concat(printable(outcome.allocator), outcome.model ? " (model)" : "",
                outcome.result.backend == "cuda" ? " (GPU)" : "");
}

std::string overflow_note(const ReplayResult& result) {
  return concat("up to ", format_bytes(result.device.peak_on_host),
                " overflowed to host memory, which held some for ", percent(result.host_time_share),
                " of the time.");
}

/// A column in which less is better.
struct Score {
  std::string_view name;
  double (*of)(const Outcome&);
};

constexpr double kNone = std::numeric_limits<double>::infinity();

constexpr Score kReserved{
    "peak reserved", [](const Outcome& it) {
      return it.result.out_of_memory ? kNone : static_cast<double>(it.result.device.peak_held);
    }};
constexpr Score kCap{"minimum limit",
                     [](const Outcome& it) { return it.least_cap ? it.least_cap->ratio : kNone; }};
constexpr Score kTime{"driver time", [](const Outcome& it) {
                        return it.result.out_of_memory ? kNone
                                                       : milliseconds(it.result.device.driver_time);
                      }};

const Outcome& best(const Comparison& comparison, const Score& score) {
  return *std::ranges::min_element(comparison.outcomes, {}, score.of);
}

std::string marked(const std::string& cell, bool is_best) {
  return cell + (is_best ? "*" : " ");
}

bool has_caps(std::span<const Comparison> comparisons) {
  return std::ranges::any_of(
      comparisons, [](const Comparison& it) { return best(it, kCap).least_cap.has_value(); });
}

void add_trace(std::vector<Row>& rows, const Comparison& comparison, bool caps) {
  for (const Outcome& it : comparison.outcomes) {
    const auto mark = [&](const std::string& cell, const Score& score) {
      return marked(cell, comparison.outcomes.size() > 1 && score.of(it) != kNone &&
                              score.of(it) == score.of(best(comparison, score)));
    };
    const ReplayResult& result = it.result;
    Row& row = rows.emplace_back(Row{label(it), "out of memory ", "-"});
    if (!result.out_of_memory) {
      row = {label(it), mark(format_bytes(result.device.peak_held), kReserved),
             efficiency_text(result)};
    }
    if (caps) {
      row.push_back(mark(it.least_cap ? fixed(it.least_cap->ratio, 3) : "-", kCap));
      row.push_back(it.least_cap ? concat(it.least_cap->flushes) : "-");
    }
    row.push_back(concat(all_calls(result.device)));
    row.push_back(mark(fixed(milliseconds(result.device.driver_time), 1), kTime));
  }
  if (const auto& it = comparison.recorded) {
    rows.push_back({comparison.recorded_by + ", as recorded",
                    marked(format_bytes(it->result.device.peak_held), false),
                    efficiency_text(it->result)});
  }
}

Row header(std::string first, std::string second, std::string third, bool caps) {
  Row row{std::move(first), std::move(second), std::move(third), "driver calls", "driver ms "};
  if (caps) row.insert(row.begin() + 3, {"minimum limit ", "flushes"});
  return row;
}

std::vector<Row> means(std::span<const Comparison> comparisons, bool caps) {
  std::vector<Row> rows{
      header(concat("mean of ", comparisons.size(), " traces"), "efficiency", "worst", caps)};
  for (std::size_t i = 0; i < comparisons[0].outcomes.size(); ++i) {
    const auto mean = [&](auto figure, int decimals) {
      double sum = 0;
      for (const Comparison& it : comparisons) sum += static_cast<double>(figure(it.outcomes[i]));
      return sum == kNone ? "-" : fixed(sum / static_cast<double>(comparisons.size()), decimals);
    };
    std::vector<std::reference_wrapper<const ReplayResult>> results;
    double worst = 1;
    std::size_t failures = 0;
    for (const Comparison& it : comparisons) {
      const ReplayResult& result = results.emplace_back(it.outcomes[i].result);
      if (!result.is_empty()) worst = std::min(worst, result.efficiency());
      if (it.outcomes[i].result.out_of_memory) ++failures;
    }
    Row& row = rows.emplace_back(
        Row{label(comparisons[0].outcomes[i]), concat("fails on ", failures), "-"});
    if (failures == 0) {
      row[1] = mean_efficiency(results);
      row[2] = row[1] == "-" ? "-" : percent(worst);
    }
    if (caps) {
      row.push_back(marked(mean(kCap.of, 3), false));
      row.push_back(mean(
          [](const Outcome& it) {
            return it.least_cap ? static_cast<double>(it.least_cap->flushes) : kNone;
          },
          1));
    }
    row.push_back(failures > 0
                      ? "-"
                      : mean([](const Outcome& it) { return all_calls(it.result.device); }, 0));
    row.push_back(mean(kTime.of, 1));
  }
  return rows;
}

bool is_ours(const Outcome& outcome) {
  return lower(outcome.allocator).starts_with("tallyalloc");
}

/// How the first tallyalloc of the comparison does against the best of its peers.
std::string standing(std::span<const Comparison> comparisons, const Score& score) {
  const std::vector<Outcome>& outcomes = comparisons[0].outcomes;
  const auto ours =
      static_cast<std::size_t>(std::ranges::find_if(outcomes, is_ours) - outcomes.begin());
  if (ours == outcomes.size()) return "";
  std::size_t wins = 0;
  std::size_t ties = 0;
  std::size_t losses = 0;
  double worst_ratio = 0;
  std::string worst;
  for (const Comparison& comparison : comparisons) {
    const Outcome& peer = *std::ranges::min_element(
        comparison.outcomes, {},
        [&](const Outcome& it) { return std::pair(is_ours(it), score.of(it)); });
    const double own = score.of(comparison.outcomes[ours]);
    const double theirs = score.of(peer);
    if (is_ours(peer) || (own == kNone && theirs == kNone)) continue;
    ++(own < theirs ? wins : own == theirs ? ties : losses);
    if (own <= theirs || own / theirs <= worst_ratio) continue;
    worst_ratio = own / theirs;
    worst = concat(" (",
                   own == kNone      ? "out of memory, unlike "
                   : worst_ratio < 2 ? percent(worst_ratio - 1) + " above "
                                     : fixed(worst_ratio, 1) + " times ",
                   printable(peer.allocator),
                   comparisons.size() > 1 ? concat(" on ", printable(peer.result.trace)) : "");
  }
  if (wins + ties + losses == 0) return "";
  const std::string record = comparisons.size() > 1
                                 ? concat("wins ", wins, ", ties ", ties, ", loses ", losses)
                             : wins > 0 ? "wins"
                             : ties > 0 ? "ties"
                                        : "loses";
  return concat("On ", score.name, ", ", printable(outcomes[ours].allocator), " ", record, worst,
                losses > 1   ? ", at worst).\n"
                : losses > 0 ? ").\n"
                             : ".\n");
}

}  // namespace

std::string replay_table(std::span<const ReplayResult> results, const Timing& timing, bool colour) {
  std::vector<Row> rows{{"trace", "peak live", "peak reserved", "efficiency", "driver ms",
                         "late share", "waited ms", "releases"}};
  double driver_time = 0;
  std::string notes;
  for (const ReplayResult& it : results) {
    const std::string name = printable(it.trace);
    rows.push_back({name, format_bytes(it.peak_live), format_bytes(it.device.peak_held),
                    efficiency_text(it), fixed(milliseconds(it.device.driver_time), 1),
                    it.late_driver_share ? percent(*it.late_driver_share) : "-",
                    fixed(milliseconds(it.device.waited), 0), concat(it.releases)});
    driver_time += milliseconds(it.device.driver_time);
    if (it.out_of_memory)
      notes += concat(name, ": out of memory after ", it.allocations, " allocations.\n");
    if (it.device.peak_on_host > 0) notes += concat(name, ": ", overflow_note(it), "\n");
    if (it.verified_blocks > 0)
      notes += concat(name, ": all ", it.verified_blocks, " blocks kept their pattern.\n");
  }
  if (results.size() > 1) {
    const auto count = static_cast<double>(results.size());
    rows.push_back({"mean", "", "", mean_efficiency(results), fixed(driver_time / count, 1)});
  }
  const ReplayResult& first = results.front();
  return concat(format_table(rows, colour), notes, "Back end: ", first.backend, ", with ",
                first.pages ? "pages." : "segments.",
                first.backend == "sim"
                    ? concat(" The device and its driver times are simulated", timing.note, ".\n")
                    : "\n");
}

std::string comparison_table(std::span<const Comparison> comparisons, bool colour) {
  const bool caps = has_caps(comparisons);
  std::string text;
  for (const Comparison& comparison : comparisons) {
    std::vector<Row> rows{header("allocator", "peak reserved ", "efficiency", caps)};
    add_trace(rows, comparison, caps);
    text += concat(printable(comparison.trace), ": ", format_bytes(comparison.peak_live),
                   " live at the peak\n", format_table(rows, colour), "\n");
  }
  if (comparisons.size() > 1) text += format_table(means(comparisons, caps), colour) + "\n";
  for (const Score& score : {kReserved, kCap, kTime}) text += standing(comparisons, score);
  if (comparisons[0].outcomes.size() > 1) text += "* is the best in its column.\n";
  return text;
}

std::vector<std::string> comparison_notes(std::span<const Comparison> comparisons) {
  std::vector<std::string> notes;
  const auto note = [&](bool applies, const std::string& sentence) {
    if (applies && std::ranges::find(notes, sentence) == notes.end()) notes.push_back(sentence);
  };
  const Bytes usual = comparisons[0].device_memory;
  for (const Outcome& it : comparisons[0].outcomes) {
    note(it.result.backend == "sim",
         concat("The device (", format_bytes(usual), ") and its driver times are simulated",
                comparisons[0].timing_note, "."));
    note(it.result.backend == "cuda", "(GPU) ran on this machine's GPU.");
    note(it.model, "(model) is an imitation of PyTorch's allocator, and not its own code.");
  }
  note(has_caps(comparisons),
       "The minimum limit is the least memory that the trace can run in, divided by its peak live "
       "bytes.");
  for (const Comparison& comparison : comparisons) {
    const std::string trace =
        comparisons.size() > 1 ? concat(printable(comparison.trace), ": ") : "";
    note(comparison.device_memory != usual,
         concat(trace, "its simulated device has ", format_bytes(comparison.device_memory), "."));
    note(comparison.starts_mid_run, concat(trace,
                                           "The recording starts mid-run. Each allocator starts "
                                           "empty and is asked for the live blocks."));
    note(comparison.failed_requests > 0,
         concat(trace,
                "The job ran out of memory, and these figures leave out the request that it was "
                "refused. tallyalloc explain includes it."));
    for (const Outcome& it : comparison.outcomes) {
      const std::string name = printable(it.allocator);
      note(it.result.inferred,
           concat(name,
                  " took no memory from the simulated device, so it is charged for "
                  "every 2 MiB page that its blocks ever touched."));
      note(it.result.device.peak_on_host > 0, concat(trace, name, ": ", overflow_note(it.result)));
      note(it.result.flushes > 0 && !it.result.out_of_memory,
           concat(trace, name, " ran short of memory and flushed its cache ", it.result.flushes,
                  it.result.flushes == 1 ? " time." : " times."));
    }
  }
  return notes;
}

std::string explanation_text(const Explanation& explanation, bool colour) {
  constexpr std::size_t kMostRows = 17;
  std::string text;
  for (const auto* const part :
       {&explanation.findings, &explanation.advice, &explanation.details}) {
    for (const std::string& line : *part) text += line + "\n";
  }
  if (const std::span<const Row> ranks = explanation.ranks; !ranks.empty()) {
    text += concat("\n", format_table(ranks.first(std::min(ranks.size(), kMostRows)), colour, 3));
    if (ranks.size() > kMostRows)
      text += concat("and ", ranks.size() - kMostRows, " more, which the page lists\n");
  }
  if (!explanation.table.empty()) text += concat("\n", format_table(explanation.table, colour));
  return text;
}

}  // namespace tally
