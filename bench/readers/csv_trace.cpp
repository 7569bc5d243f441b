// Reads the CSV trace format of docs/traces.md.
#include <map>
#include <unordered_map>

#include "allocator/recorder.h"
#include "base/text.h"
#include "bench/readers/formats.h"
#include "bench/readers/trace_builder.h"

namespace tally {
namespace {

using Op = TraceEvent::Op;

enum Column : std::uint8_t { kTime, kOp, kId, kSize, kStream, kDevice, kPool };
constexpr std::array<std::string_view, 7> kNames{"time_us", "op",     "id",  "size",
                                                 "stream",  "device", "pool"};

class Parser {
 public:
  explicit Parser(CsvTable& table) : table_(table), builder_(table.place()) {}

  Trace parse() && {
    Place title{table_.place().file};
    for (const std::string& line : table_.titles()) {
      ++title.line;
      check_version(line, title);
    }
    while (table_.next()) parse_row();
    return builder_.finish();
  }

 private:
  static void check_version(std::string_view line, const Place& place) {
    if (line.starts_with('"')) line.remove_prefix(1);
    if (!line.starts_with(kTraceMark)) return;
    line.remove_prefix(kTraceMark.size());
    const std::string_view version = line.substr(0, line.find_first_of(",;|\t\" "));
    if (const int number = parse_number<int>(version).value_or(0);
        number < 1 || number > kTraceVersion) {
      place.fail(concat("trace format ", quote(version), " is unknown; this tallyalloc reads 1 to ",
                        kTraceVersion, ", so try a newer one"));
    }
  }

  void parse_row() {
    const auto op = static_cast<Op>(table_.one_of(kOp, kOpNames));
    builder_.set_time(table_.number(kTime));
    switch (op) {
      case Op::kAlloc:
        return parse_alloc();
      case Op::kFree:
      case Op::kRecordStream:
        return parse_use(op);
      case Op::kStep:
        return builder_.add({.op = op});
      case Op::kRelease:
        return builder_.add({.device = device(), .op = op});
      case Op::kPoolCreate:
        if (!pools_.emplace(pool_key(), builder_.create_pool(device())).second) {
          table_.fail(concat("pool ", table_.number(kPool), " already exists"));
        }
        return;
      case Op::kPoolRelease:
        builder_.add({.pool = pool(), .device = device(), .op = op});
        pools_.erase(pool_key());
    }
  }

  void parse_alloc() {
    const std::uint64_t id = table_.number(kId);
    if (!live_.emplace(id, builder_.trace().events.size()).second) {
      table_.fail(concat("id ", id, " is allocated again while it is live"));
    }
    builder_.allocate({.size = table_.number(kSize),
                       .stream = stream(),
                       .pool = table_.text(kPool).empty() ? 0 : pool(),
                       .device = device()});
  }

  void parse_use(Op op) {
    const auto block = live_.find(table_.number(kId));
    if (block == live_.end()) {
      table_.fail(concat(table_.text(kOp), " of id ", table_.number(kId),
                         ", which was never allocated or is already freed"));
    }
    const TraceEvent allocation = builder_.trace().events[block->second];
    if (op == Op::kRecordStream) return builder_.record_stream(allocation, stream());
    builder_.free(allocation);
    live_.erase(block);
  }

  std::uint32_t stream() { return builder_.stream(table_.number(kStream)); }

  std::uint8_t device() {
    return builder_.device(table_.has(kDevice) ? lower(table_.required(kDevice)) : "");
  }

  std::pair<std::uint8_t, std::uint64_t> pool_key() { return {device(), table_.number(kPool)}; }

  std::uint32_t pool() {
    const auto found = pools_.find(pool_key());
    if (found == pools_.end()) {
      table_.fail(concat("pool ", table_.number(kPool),
                         " was never created on this device, or is released"));
    }
    return found->second;
  }

  CsvTable& table_;
  TraceBuilder builder_;
  std::unordered_map<std::uint64_t, std::size_t> live_;  // an id, to the event that allocated it
  std::map<std::pair<std::uint8_t, std::uint64_t>, std::uint32_t> pools_;
};

}  // namespace

const CsvColumns kTraceColumns{kNames, 5};

Trace read_csv_trace(CsvTable& table) {
  return Parser(table).parse();
}

}  // namespace tally
