#include "bench/cli/report.h"

#include <nlohmann/json.hpp>

#include "accounting/text.h"

namespace tally {
namespace {

using Json = nlohmann::ordered_json;

double milliseconds(Nanos time) {
  return std::chrono::duration<double, std::milli>(time).count();
}

std::string percent(double share) {
  return fixed(100 * share, 2) + "%";
}

Json to_json(const ReplayResult& result) {
  Json calls;
  for (std::size_t i = 0; i < kCallNames.size(); ++i) {
    calls[std::string(kCallNames[i])] = result.device.calls[i];
  }
  return {
      {"trace", result.trace},
      {"allocator", result.pages ? "tallyalloc" : "tallyalloc-segments"},
      {"backend", result.backend},
      {"allocations", result.allocations},
      {"frees", result.frees},
      {"peak_live_bytes", result.peak_live},
      {"peak_reserved_bytes", result.device.peak_held},
      {"final_live_bytes", result.final_live},
      {"final_reserved_bytes", result.device.held},
      {"efficiency", result.efficiency()},
      {"releases", result.releases},
      {"pages_moved", result.pages_moved},
      {"driver_calls", calls},
      {"driver_ms", milliseconds(result.device.driver_time)},
      {"late_driver_share", result.late_driver_share ? Json(*result.late_driver_share) : Json()},
      {"host_wait_ms", milliseconds(result.device.waited)},
      {"verified_blocks", result.verified_blocks},
      {"out_of_memory", result.out_of_memory.has_value()}};
}

}  // namespace

std::string table_report(std::span<const ReplayResult> results, bool colour) {
  std::vector<Row> rows{{"trace", "peak live", "peak reserved", "efficiency", "driver ms",
                         "late share", "waited ms", "releases"}};
  double efficiency = 0;
  double driver_time = 0;
  std::string notes;
  for (const ReplayResult& it : results) {
    const std::string name = printable(it.trace);
    rows.push_back({name, format_bytes(it.peak_live), format_bytes(it.device.peak_held),
                    percent(it.efficiency()), fixed(milliseconds(it.device.driver_time), 1),
                    it.late_driver_share ? percent(*it.late_driver_share) : "-",
                    fixed(milliseconds(it.device.waited), 0), concat(it.releases)});
    efficiency += it.efficiency();
    driver_time += milliseconds(it.device.driver_time);
    if (it.out_of_memory)
      notes += concat(name, ": out of memory after ", it.allocations, " allocations.\n");
    if (it.verified_blocks > 0)
      notes += concat(name, ": all ", it.verified_blocks, " blocks kept their pattern.\n");
  }
  if (results.size() > 1) {
    const auto count = static_cast<double>(results.size());
    rows.push_back({"mean", "", "", percent(efficiency / count), fixed(driver_time / count, 1)});
  }
  const ReplayResult& first = results.front();
  return concat(
      format_table(rows, colour), notes, "Back end: ", first.backend, ", with ",
      first.pages ? "pages." : "segments.",
      first.backend == "sim" ? " The device and its driver times are simulated.\n" : "\n");
}

std::string json_report(std::span<const ReplayResult> results) {
  Json list = Json::array();
  for (const ReplayResult& result : results) list.push_back(to_json(result));
  // A file name need not be UTF-8.
  return (results.size() == 1 ? list[0] : list)
             .dump(2, ' ', false, Json::error_handler_t::replace) +
         "\n";
}

}  // namespace tally
