#include "accounting/summary.h"

#include <iterator>

namespace tally {

void for_each_line(const Snapshot& snapshot,
                   const std::function<void(Device, bool whole_type, const Tally&)>& visit) {
  for (auto entry = snapshot.devices.begin(); entry != snapshot.devices.end(); ++entry) {
    const auto& [device, tally] = *entry;
    visit(device, false, tally);
    const auto next = std::next(entry);
    if (next == snapshot.devices.end() || next->first.type != device.type) {
      visit(device, true, snapshot.sum(device.type));
    }
  }
}

std::vector<Row> summary_rows(const Snapshot& snapshot) {
  std::vector<Row> rows{{"device", "allocated", "reserved", "peak allocated", "peak reserved",
                         "freed ever", "releases"}};
  // These two columns appear only in a job that has such memory.
  const Tally all = snapshot.sum();
  if (all.paused > 0) rows.back().emplace_back("paused");
  if (all.peak_overflowed > 0) rows.back().emplace_back("overflowed");
  for_each_line(snapshot, [&](Device device, bool whole_type, const Tally& tally) {
    rows.push_back({whole_type ? concat("all ", to_string(device.type)) : to_string(device),
                    format_bytes(tally.allocated), format_bytes(tally.reserved),
                    format_bytes(tally.peak_allocated), format_bytes(tally.peak_reserved),
                    format_bytes(tally.freed_ever), concat(tally.releases)});
    if (all.paused > 0) rows.back().push_back(format_bytes(tally.paused));
    if (all.peak_overflowed > 0) rows.back().push_back(format_bytes(tally.overflowed));
  });
  return rows;
}

std::string format_summary(const Snapshot& snapshot, bool colour) {
  return format_table(summary_rows(snapshot), colour);
}

}  // namespace tally
