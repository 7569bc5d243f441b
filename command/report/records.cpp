#include "command/report/records.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "command/report/csv.h"
#include "command/report/figures.h"

namespace tally {
namespace {

using Json = nlohmann::ordered_json;

// A name need not be UTF-8.
std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json record(const ReplayResult& result, const std::string& allocator) {
  Json calls;
  for (std::size_t i = 0; i < kCallNames.size(); ++i) {
    calls[std::string(kCallNames[i])] = result.device.calls[i];
  }
  return {
      {"trace", result.trace},
      {"allocator", allocator},
      {"backend", result.backend},
      {"allocations", result.allocations},
      {"frees", result.frees},
      {"peak_live_bytes", result.peak_live},
      {"peak_reserved_bytes", result.device.peak_held},
      {"final_live_bytes", result.final_live},
      {"final_reserved_bytes", result.device.held},
      {"efficiency", result.is_empty() ? Json() : Json(result.efficiency())},
      {"releases", result.releases},
      {"pages_moved", result.pages_moved},
      {"driver_calls", calls},
      {"driver_ms", milliseconds(result.device.driver_time)},
      {"late_driver_share", result.late_driver_share ? Json(*result.late_driver_share) : Json()},
      {"host_wait_ms", milliseconds(result.device.waited)},
      {"verified_blocks", result.verified_blocks},
      {"out_of_memory", result.out_of_memory.has_value()},
      {"peak_host_bytes", result.device.peak_on_host},
      {"host_time_share", result.host_time_share}};
}

Json record(const Comparison& comparison, const Outcome& outcome, bool least_cap) {
  Json it = record(outcome.result, outcome.allocator);
  it["model"] = outcome.model;
  it["recorded_peak_reserved_bytes"] =
      comparison.recorded ? Json(comparison.recorded->result.device.peak_held) : Json();
  if (least_cap) {
    const std::optional<LeastCap>& cap = outcome.least_cap;
    it["least_cap"] = cap ? Json(cap->ratio) : Json();
    it["least_cap_bytes"] = cap ? Json(cap->limit) : Json();
    it["least_cap_flushes"] = cap ? Json(cap->flushes) : Json();
  }
  return it;
}

}  // namespace

std::string replay_json(std::span<const ReplayResult> results) {
  Json list = Json::array();
  for (const ReplayResult& it : results) {
    list.push_back(record(it, it.pages ? "tallyalloc" : "tallyalloc-segments"));
  }
  return dump(results.size() == 1 ? list[0] : list, 2) + "\n";
}

std::string comparison_json(std::span<const Comparison> comparisons, bool least_cap) {
  Json list = Json::array();
  for (const Comparison& comparison : comparisons) {
    for (const Outcome& it : comparison.outcomes) list.push_back(record(comparison, it, least_cap));
  }
  return dump(list, 2) + "\n";
}

std::string comparison_csv(std::span<const Comparison> comparisons, bool least_cap) {
  std::string header;
  std::string rows;
  for (const Comparison& comparison : comparisons) {
    for (const Outcome& outcome : comparison.outcomes) {
      Json fields = record(comparison, outcome, least_cap);
      fields["driver_calls"] = all_calls(outcome.result.device);
      header.clear();
      for (auto field = fields.begin(); field != fields.end(); ++field) {
        header += field.key() + ",";
        rows += field->is_string() ? csv_text(field->get<std::string>())
                : field->is_null() ? ""
                                   : dump(*field);
        rows += ',';
      }
      header.back() = rows.back() = '\n';
    }
  }
  return header + rows;
}

std::string json_text(std::string_view text) {
  return dump(text);
}

}  // namespace tally
