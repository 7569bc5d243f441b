#include "accounting/census.h"

namespace tally {
namespace {

void reset_gauges(Census& census, void (Gauge::*reset)()) {
  const auto reset_all = [reset](Gauges& gauges) {
    (gauges.all.*reset)();
    for (Gauge& band : gauges.bands) (band.*reset)();
  };
  for (Gauges* const gauges :
       {&census.gaps, &census.gap_bytes, &census.segments, &census.reserved}) {
    reset_all(*gauges);
  }
  for (auto& [name, gauges] : census.reserved_by_pool) reset_all(gauges);
}

}  // namespace

void Census::reset_peaks() {
  blocks.reset_peaks();
  reset_gauges(*this, &Gauge::reset_peak);
  for (Durations* const it : {&purchases, &returns}) *it = {it->count, it->total};
}

void Census::reset_totals() {
  blocks.reset_totals();
  reset_gauges(*this, &Gauge::reset_totals);
  for (Durations* const it : {&purchases, &returns}) *it = {0, {}, it->least, it->most};
  retries = waits = 0;
}

}  // namespace tally
