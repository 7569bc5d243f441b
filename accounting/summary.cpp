#include "accounting/summary.h"

#include <iterator>
#include <utility>

#include "accounting/text.h"

namespace tally {
namespace {

Row summary_row(std::string name, const Tally& tally) {
  return {std::move(name),
          format_bytes(tally.allocated),
          format_bytes(tally.reserved),
          format_bytes(tally.peak_allocated),
          format_bytes(tally.peak_reserved),
          format_bytes(tally.freed_ever),
          concat(tally.releases)};
}

}  // namespace

std::string format_summary(const Snapshot& snapshot, bool colour) {
  std::vector<Row> rows{{"device", "allocated", "reserved", "peak allocated", "peak reserved",
                         "freed ever", "releases"}};
  for (auto entry = snapshot.devices.begin(); entry != snapshot.devices.end(); ++entry) {
    const auto& [device, tally] = *entry;
    rows.push_back(summary_row(to_string(device), tally));
    const auto next = std::next(entry);
    if (next == snapshot.devices.end() || next->first.type != device.type) {
      rows.push_back(
          summary_row(concat("all ", to_string(device.type)), snapshot.sum(device.type)));
    }
  }
  return format_table(rows, colour);
}

}  // namespace tally
