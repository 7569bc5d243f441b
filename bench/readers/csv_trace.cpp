// Reads the CSV trace format of docs/traces.md.
#include <algorithm>
#include <array>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <unordered_map>

#include "accounting/text.h"
#include "allocator/recorder.h"
#include "bench/readers/csv_row.h"
#include "bench/readers/line_reader.h"
#include "bench/readers/trace.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;

enum Column : std::uint8_t { kTime, kOp, kId, kSize, kStream, kDevice, kPool };
constexpr std::array<std::string_view, 7> kColumns{"time_us", "op",     "id",  "size",
                                                   "stream",  "device", "pool"};
constexpr std::size_t kRequiredColumns = 5;

// In the order of TraceEvent::Op.
constexpr std::array<std::string_view, 7> kOps{
    "alloc", "free", "step", "record_stream", "release", "pool_create", "pool_release"};

constexpr int kMostLinesBeforeHeader = 20;
constexpr std::size_t kMostDevices = 64;
constexpr std::uint64_t kLatestMicrosecond = std::uint64_t{1} << 52;

class Parser {
 public:
  explicit Parser(const std::string& path) : lines_(path) {}

  Trace parse() && {
    find_header();
    while (const auto line = lines_.next()) {
      if (!split_row(*line, separator_, fields_))
        lines_.fail("a field has a stray or unclosed quote");
      while (!fields_.empty() && fields_.back().empty()) fields_.pop_back();
      if (fields_.empty()) continue;
      if (fields_.size() > width_) {
        lines_.fail(concat(fields_.size(), " fields, but the header has ", width_));
      }
      trace_.events.push_back(parse_event());
    }
    if (trace_.devices.empty()) trace_.devices.emplace_back();
    return std::move(trace_);
  }

 private:
  struct Block {
    std::uint32_t number = 0;
    std::uint8_t device = 0;
  };

  void find_header() {
    for (int i = 0; i < kMostLinesBeforeHeader; ++i) {
      const auto line = lines_.next();
      if (!line) break;
      check_version(*line);
      for (const char separator : {',', ';', '\t', '|'}) {
        if (split_row(*line, separator, fields_) && read_header()) {
          separator_ = separator;
          return;
        }
      }
    }
    lines_.fail("not a trace: found no header with the columns time_us,op,id,size,stream");
  }

  void check_version(std::string_view line) const {
    if (line.starts_with('"')) line.remove_prefix(1);
    if (!line.starts_with(kTraceMark)) return;
    line.remove_prefix(kTraceMark.size());
    const std::string_view version = line.substr(0, line.find_first_of(",;\t\" "));
    if (const int number = parse_number<int>(version).value_or(0);
        number < 1 || number > kTraceVersion) {
      lines_.fail(concat("trace format ", quote(version),
                         " is unknown; this tallyalloc reads 1 to ", kTraceVersion,
                         ", so try a newer one"));
    }
  }

  bool read_header() {
    columns_ = {};
    std::optional<std::string_view> repeated;
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      const auto name = std::ranges::find(kColumns, lower(fields_[i]));
      if (name == kColumns.end()) continue;
      auto& column = columns_[static_cast<std::size_t>(name - kColumns.begin())];
      if (column) repeated = *name;
      column = i;
    }
    if (std::ranges::count_if(columns_, [](auto it) { return it.has_value(); }) < 3) return false;
    if (repeated) lines_.fail(concat("the header has the column '", *repeated, "' twice"));
    for (std::size_t i = 0; i < kRequiredColumns; ++i) {
      if (!columns_[i]) lines_.fail(concat("the header has no column '", kColumns[i], "'"));
    }
    width_ = fields_.size();
    return true;
  }

  std::string_view text(Column column) const {
    const std::size_t index = columns_[column].value_or(fields_.size());
    return index < fields_.size() ? fields_[index] : std::string_view();
  }

  std::uint64_t number(Column column) const {
    std::string_view digits = text(column);
    if (digits.empty()) lines_.fail(concat(kColumns[column], " is missing; is the line cut off?"));
    // Spreadsheets and data frames write 1024 as 1024.0. Three zeros may be a thousands separator.
    if (const std::size_t point = digits.find_first_of(".,"); point != digits.npos) {
      const std::string_view decimals = digits.substr(point + 1);
      if (decimals.size() != 3 && decimals.find_first_not_of('0') == digits.npos) {
        digits = digits.substr(0, point);
      }
    }
    const auto value = parse_number<std::uint64_t>(digits);
    if (!value) {
      lines_.fail(concat(kColumns[column], " is ", quote(text(column)),
                         ", which is not a whole number from 0 to 2^64 - 1 in plain digits"));
    }
    return *value;
  }

  TraceEvent parse_event() {
    const auto op = std::ranges::find(kOps, lower(text(kOp)));
    if (op == kOps.end()) {
      lines_.fail(
          concat("op is ", quote(text(kOp)),
                 ", which is none of alloc, free, step, record_stream, release, pool_create "
                 "and pool_release"));
    }
    TraceEvent event{.time = time(), .op = static_cast<Op>(op - kOps.begin())};
    switch (event.op) {
      case Op::kAlloc:
        parse_alloc(event);
        break;
      case Op::kFree:
      case Op::kRecordStream:
        parse_use(event);
        break;
      case Op::kStep:
        break;
      case Op::kRelease:
        event.device = device();
        break;
      case Op::kPoolCreate:
        event.device = device();
        event.pool = ++pool_count_;
        if (!pools_.emplace(std::pair(event.device, number(kPool)), event.pool).second) {
          lines_.fail(concat("pool ", number(kPool), " already exists"));
        }
        break;
      case Op::kPoolRelease:
        event.device = device();
        event.pool = pool(event.device);
        pools_.erase({event.device, number(kPool)});
        break;
    }
    return event;
  }

  void parse_alloc(TraceEvent& event) {
    if (trace_.blocks == std::numeric_limits<std::uint32_t>::max()) {
      lines_.fail("more than 2^32 - 1 allocations");
    }
    const std::uint64_t id = number(kId);
    event.size = number(kSize);
    event.stream = stream();
    event.device = device();
    event.block = trace_.blocks++;
    if (!text(kPool).empty()) event.pool = pool(event.device);
    if (!live_.emplace(id, Block{event.block, event.device}).second) {
      lines_.fail(concat("id ", id, " is allocated again while it is live"));
    }
  }

  void parse_use(TraceEvent& event) {
    const auto block = live_.find(number(kId));
    if (block == live_.end()) {
      lines_.fail(concat(text(kOp), " of id ", number(kId),
                         ", which was never allocated or is already freed"));
    }
    event.block = block->second.number;
    event.device = block->second.device;
    if (event.op == Op::kFree) {
      live_.erase(block);
    } else {
      event.stream = stream();
    }
  }

  /// From the first event on. Threads may be logged slightly out of order, which counts as no time.
  Nanos time() {
    const std::uint64_t stamp = number(kTime);
    if (stamp > kLatestMicrosecond)
      lines_.fail(concat("time_us is ", stamp, ", which is over 2^52"));
    if (trace_.events.empty()) first_time_ = stamp;
    last_time_ = std::max(last_time_, stamp);
    return std::chrono::microseconds(last_time_ - first_time_);
  }

  std::uint32_t stream() {
    return streams_.try_emplace(number(kStream), streams_.size()).first->second;
  }

  std::uint8_t device() {
    auto& devices = trace_.devices;
    const std::string name = lower(text(kDevice));
    if (name.empty() && columns_[kDevice]) lines_.fail("device is missing; is the line cut off?");
    const auto index = static_cast<std::size_t>(std::ranges::find(devices, name) - devices.begin());
    if (index == kMostDevices) lines_.fail(concat("more than ", kMostDevices, " devices"));
    if (index == devices.size()) devices.push_back(name);
    return static_cast<std::uint8_t>(index);
  }

  std::uint32_t pool(std::uint8_t on_device) const {
    const auto found = pools_.find({on_device, number(kPool)});
    if (found == pools_.end()) {
      lines_.fail(
          concat("pool ", number(kPool), " was never created on this device, or is released"));
    }
    return found->second;
  }

  LineReader lines_;
  char separator_ = ',';
  std::size_t width_ = 0;
  std::array<std::optional<std::size_t>, kColumns.size()> columns_;
  std::vector<std::string_view> fields_;
  Trace trace_;
  std::uint64_t first_time_ = 0;
  std::uint64_t last_time_ = 0;
  std::unordered_map<std::uint64_t, Block> live_;
  std::unordered_map<std::uint64_t, std::uint32_t> streams_{{0, 0}};
  std::map<std::pair<std::uint8_t, std::uint64_t>, std::uint32_t> pools_;
  std::uint32_t pool_count_ = 0;
};

std::string name_of(const std::string& path) {
  std::string name = std::filesystem::path(path).filename().string();
  for (const std::string_view ending : {".gz", ".csv"}) {
    if (name.size() > ending.size() && name.ends_with(ending))
      name.resize(name.size() - ending.size());
  }
  return name;
}

}  // namespace

Trace read_trace(const std::string& path) {
  Trace trace = Parser(path).parse();
  trace.name = name_of(path);
  return trace;
}

}  // namespace tally
