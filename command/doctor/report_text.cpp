#include "command/doctor/report_text.h"

#include <vector>

#include "base/bytes.h"
#include "base/text.h"

namespace tally::doctor {
namespace {

std::string text_of(const Json& value) {
  return value.get<std::string>();
}

std::string device_text(const Json& device) {
  return concat(text_of(device["type"]), ":", device["index"].get<int>(), " is ",
                text_of(device["name"]), ", with ", format_bytes(device["memory"].get<Bytes>()),
                " and driver ", text_of(device["driver"]), ".\nIt uses ", text_of(device["mode"]),
                ": ", text_of(device["mode_reason"]), ".\n\n");
}

std::string checks_text(const Json& checks, bool colour) {
  std::vector<Row> rows{{"check", "result", "detail"}};
  for (const Json& it : checks) {
    const Json& remedy = it["avoided_by"];
    rows.push_back({text_of(it["name"]),
                    it["result"] == "failed" ? "FAILED" : text_of(it["result"]),
                    concat(text_of(it["detail"]),
                           remedy.is_null() ? "" : concat("; ", text_of(remedy), " avoids it"))});
  }
  return format_table(rows, colour, 3) + "\n";
}

std::string calls_text(const Json& calls, bool colour) {
  std::vector<Row> rows{{"driver call", "here, us", "simulator, us"}};
  for (const Json& it : calls) {
    rows.push_back({text_of(it["call"]), fixed(it["measured_us"].get<double>(), 2),
                    fixed(it["simulated_us"].get<double>(), 2)});
  }
  return calls.empty() ? "" : format_table(rows, colour) + "\n";
}

std::string verdict_text(const Json& report) {
  if (report["verdict"] == "sound") return "Verdict: tallyalloc is sound on this GPU.\n";
  return concat("Verdict: tallyalloc is NOT sound on this GPU with these settings. ",
                report["avoided_by"].is_null()
                    ? "No setting was found that avoids it, so do not use it here."
                    : concat("It passes with TALLYALLOC_CONF=", text_of(report["avoided_by"]), "."),
                "\nPlease attach the output of `tallyalloc doctor --json` to a bug report.\n");
}

}  // namespace

std::string report_text(const Json& report, bool colour) {
  if (report["verdict"] == "no_gpu") {
    return concat("Verdict: there is no GPU to check: ", text_of(report["reason"]),
                  "\n\nWithout one you can still:\n"
                  "  tallyalloc compare SNAPSHOT   see what a job would hold, from a memory "
                  "snapshot of PyTorch's\n"
                  "  tallyalloc explain SNAPSHOT   tell its fragmentation from its real demand\n"
                  "  tallyalloc run -- COMMAND     serve and count a job's CPU tensors\n"
                  "  make demo, make test          in a checkout: simulated jobs, and all tests on "
                  "stand-in drivers\n");
  }
  return concat(report["device"].is_null() ? "" : device_text(report["device"]),
                checks_text(report["checks"], colour), calls_text(report["driver_calls"], colour),
                verdict_text(report));
}

}  // namespace tally::doctor
