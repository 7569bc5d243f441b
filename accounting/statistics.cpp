#include "accounting/statistics.h"

namespace tally {
namespace {

void reset_gauges(Statistics& statistics, void (Gauge::*reset)()) {
  const auto reset_all = [reset](Gauges& gauges) {
    (gauges.all.*reset)();
    for (Gauge& band : gauges.bands) (band.*reset)();
  };
  for (Gauges* const gauges :
       {&statistics.gaps, &statistics.gap_bytes, &statistics.segments, &statistics.reserved}) {
    reset_all(*gauges);
  }
  for (auto& [name, gauges] : statistics.reserved_by_pool) reset_all(gauges);
}

}  // namespace

void Statistics::reset_peaks() {
  blocks.reset_peaks();
  reset_gauges(*this, &Gauge::reset_peak);
  for (Durations* const it : {&driver_allocations, &driver_frees}) *it = {it->count, it->total};
}

void Statistics::reset_totals() {
  blocks.reset_totals();
  reset_gauges(*this, &Gauge::reset_totals);
  for (Durations* const it : {&driver_allocations, &driver_frees})
    *it = {0, {}, it->least, it->most};
  retries = waits = 0;
}

}  // namespace tally
