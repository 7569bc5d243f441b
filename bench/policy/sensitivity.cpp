// Halves and doubles each constant of the paging policy, and prints how far that moves the
// efficiency of the traces that are named. All figures are simulated.
#include <cmath>
#include <cstdio>

#include "base/text.h"
#include "command/replay/replay.h"

namespace tally {
namespace {

#define TALLY_CONSTANT(name) std::pair(#name, &PagingConstants::name)
constexpr std::array kConstants{TALLY_CONSTANT(time_share),
                                TALLY_CONSTANT(page_mib),
                                TALLY_CONSTANT(patience_ms),
                                TALLY_CONSTANT(pages_in_heap),
                                TALLY_CONSTANT(pages_in_room),
                                TALLY_CONSTANT(refill_patience_ms),
                                TALLY_CONSTANT(refills_in_room),
                                TALLY_CONSTANT(refill_gaps),
                                TALLY_CONSTANT(least_yield),
                                TALLY_CONSTANT(least_margin),
                                TALLY_CONSTANT(moves_per_gib),
                                TALLY_CONSTANT(moves_of_any_job),
                                TALLY_CONSTANT(margin_at_allowance),
                                TALLY_CONSTANT(near_miss),
                                TALLY_CONSTANT(least_apart_mib),
                                TALLY_CONSTANT(headroom),
                                TALLY_CONSTANT(spares)};
static_assert(kConstants.size() * sizeof(double) == sizeof(PagingConstants), "one is missing");

constexpr double kMostPoints = 2;

double percent(const Trace& trace, const PagingConstants& constants) {
  ReplayOptions options;
  options.settings.paging = constants;
  return 100 * replay(trace, options).efficiency();
}

int run(std::span<char*> paths) {
  std::vector<std::pair<Trace, double>> traces;
  for (const char* const path : paths) {
    auto& [trace, usual] = traces.emplace_back(read_trace(path), 0);
    usual = percent(trace, {});
  }
  std::vector<Row> rows{{"constant", "times", "moves most", "by points"}};
  int too_far = 0;
  for (const auto& [name, member] : kConstants) {
    for (const double factor : {0.5, 2.0}) {
      PagingConstants changed;
      changed.*member *= factor;
      double most = 0;
      std::string which = "none";
      for (const auto& [trace, usual] : traces) {
        const double points = percent(trace, changed) - usual;
        if (std::abs(points) <= std::abs(most)) continue;
        most = points;
        which = printable(trace.name);
      }
      too_far += std::abs(most) > kMostPoints ? 1 : 0;
      rows.push_back({name, fixed(factor, 1), which, fixed(most, 2)});
    }
  }
  std::printf("%s%d of %zu changes move a trace by more than two points.\n",
              format_table(rows, false, 3).c_str(), too_far, rows.size() - 1);
  return too_far == 0 ? 0 : 1;
}

}  // namespace
}  // namespace tally

int main(int argc, char** argv) {
  try {
    if (argc > 1) return tally::run({argv + 1, argv + argc});
    tally::tell_user("usage: tallyalloc_sensitivity TRACE...");
  } catch (const std::exception& error) {
    tally::tell_user(error.what());
  }
  return 2;
}
