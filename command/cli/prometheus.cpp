#include "command/cli/prometheus.h"

#include <map>

namespace tally {
namespace prometheus {
namespace {

std::string label(std::string_view name, std::string_view value) {
  std::string text = concat(name, "=\"");
  for (const char it : printable(value))
    text += concat(it == '"' || it == '\\' ? "\\" : "", std::string(1, it));
  return text + '"';
}

class Metrics {
 public:
  /// The samples of a metric have to stand together, and each set of labels only once.
  void add(std::string_view name, std::string_view help, const std::string& labels,
           const std::string& value) {
    Family& family = families_[concat("tallyalloc_", name)];
    family.help = help;
    family.samples.try_emplace(labels, value);
  }

  std::string text() const {
    std::string text;
    for (const auto& [name, family] : families_) {
      text += concat("# HELP ", name, " ", family.help, "\n# TYPE ", name,
                     name.ends_with("_total") ? " counter\n" : " gauge\n");
      for (const auto& [labels, value] : family.samples)
        text += concat(name, "{", labels, "} ", value, "\n");
    }
    return text;
  }

 private:
  struct Family {
    std::string_view help;
    std::map<std::string, std::string> samples;
  };

  std::map<std::string, Family> families_;
};

void add_row(Metrics& metrics, const Role& role, const Board::Row& row) {
  const std::string labels =
      concat(label("host", role.host), ",", label("pid", concat(role.pid)), ",",
             label("rank", role.rank), ",", label("device", to_string(device_of(row))), ",",
             label("allocator", concat(row.instance)));
  const auto add = [&](std::string_view name, std::string_view help, std::uint64_t value,
                       const std::string& more = "") {
    metrics.add(name, help, labels + more, concat(value));
  };
  const Tally& tally = row.figures.tally;
  add("allocated_bytes", "In live blocks.", tally.allocated);
  add("reserved_bytes", "Held from the device.", tally.reserved);
  add("peak_allocated_bytes", "The most in live blocks.", tally.peak_allocated);
  add("peak_reserved_bytes", "The most held from the device.", tally.peak_reserved);
  add("paused_bytes", "In paused blocks.", tally.paused);
  add("overflowed_bytes", "Overflowed to host memory.", tally.overflowed);
  add("given_to_others_bytes_total", "Given back for the GPU's other users.",
      row.figures.given_to_others);
  add("releases_total", "Releases of the cache.", tally.releases);
  add("out_of_memory_errors_total", "Requests that did not fit.", tally.out_of_memory_errors);
  metrics.add("driver_seconds_total", "Time in the driver's memory calls.", labels,
              fixed(std::chrono::duration<double>(row.figures.driver_time).count(), 6));
  for (const Board::Holder& it : row.holders) {
    if (it.blocks > 0)
      add("holder_bytes", "Of the largest holders.", it.bytes,
          "," + label("holder", it.name.get()));
  }
  if (row.shares.total == 0) return;
  for (const DeviceShares::Part& it : row.shares.parts()) {
    add("device_bytes", "The parts of the whole GPU.", it.bytes,
        concat(",", label("part", it.key), ",",
               label("other_pid", it.neighbour != nullptr ? concat(it.neighbour->pid) : "")));
  }
}

}  // namespace
}  // namespace prometheus

std::string as_prometheus(std::span<const BoardCopy> boards) {
  prometheus::Metrics metrics;
  for (const BoardCopy& process : boards) {
    for (const Board::Row& row : process.live_rows())
      prometheus::add_row(metrics, process.role(), row);
  }
  return metrics.text();
}

}  // namespace tally
