// Reads the log of RMM's logging_resource_adaptor.
#include <unordered_map>

#include "base/text.h"
#include "traces/readers/formats.h"
#include "traces/readers/trace_builder.h"

namespace tally {
namespace rmm_log {
namespace {

enum Column : std::uint8_t { kTime, kAction, kPointer, kSize, kStream, kThread };
constexpr std::array<std::string_view, 6> kNames{"time", "action", "pointer",
                                                 "size", "stream", "thread"};

enum Action : std::uint8_t { kAllocate, kFree, kFailure };
constexpr std::array<std::string_view, 3> kActions{"allocate", "free", "allocate failure"};

constexpr std::uint64_t kDay = std::uint64_t{86'400} * 1'000'000;
constexpr std::uint64_t kLegacyStream = 1;
constexpr std::uint64_t kPerThreadStream = 2;

/// Microseconds since midnight, from 13:05:09.123456. Early releases put a colon for the point.
std::uint64_t time_of_day(const CsvTable& table) {
  std::string_view rest = table.required(kTime);
  const auto take = [&](std::string_view ends, std::uint64_t below) {
    const std::string_view digits = rest.substr(0, rest.find_first_of(ends));
    rest.remove_prefix(std::min(digits.size() + 1, rest.size()));
    const std::uint64_t value = parse_number<std::uint64_t>(digits).value_or(below);
    if (value >= below) table.reject(kTime, "is not a time of day such as 13:05:09.123456");
    return value;
  };
  const std::uint64_t hours = take(":", 24);
  const std::uint64_t minutes = hours * 60 + take(":", 60);
  const std::uint64_t seconds = minutes * 60 + take(".,:", 61);
  std::string fraction(rest);
  fraction.resize(6, '0');
  rest = fraction;
  return seconds * 1'000'000 + take("", 1'000'000);
}

/// A pointer or a stream: hexadecimal after 0x, and otherwise a plain number.
std::uint64_t handle(const CsvTable& table, Column column) {
  const std::string text = lower(table.required(column));
  if (text == "(nil)") return 0;
  if (!text.starts_with("0x")) return table.number(column);
  std::uint64_t value = 0;
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data() + 2, end, value, 16);
  if (result.ec != std::errc{} || result.ptr != end) table.reject(column, "is not an address");
  return value;
}

std::uint64_t stream_handle(const CsvTable& table) {
  const std::uint64_t stream = handle(table, kStream);
  // No real handle has the top bit set.
  if (stream == kPerThreadStream && table.has(kThread)) return ~table.number(kThread);
  return stream == kLegacyStream ? 0 : stream;
}

Trace read(CsvTable& table) {
  TraceBuilder builder(table.place());
  std::unordered_map<Address, TraceEvent> live;
  std::uint64_t last = 0;
  while (table.next()) {
    const std::size_t action = table.one_of(kAction, kActions);
    // The log has no date, so each time is taken on the day that puts it nearest to the last.
    std::uint64_t time = time_of_day(table) + last / kDay * kDay;
    if (last == 0 || time + kDay / 2 < last) time += kDay;
    if (last > 0 && time > last + kDay / 2) time -= kDay;
    builder.set_time(time);
    last = std::max(last, time);

    const TraceEvent request{.size = table.number(kSize),
                             .stream = builder.stream(stream_handle(table))};
    if (action == kFailure) {
      builder.add_failure(request, {});
      continue;
    }
    const Address pointer = handle(table, kPointer);
    if (pointer == 0 && request.size == 0) continue;
    if (action == kAllocate) {
      if (!live.emplace(pointer, builder.allocate(request)).second) {
        table.reject(kPointer, "is allocated again while it is live");
      }
      continue;
    }
    const auto block = live.extract(pointer);
    if (!block) table.reject(kPointer, "was never allocated or is already freed");
    const TraceEvent& allocation = block.mapped();
    if (allocation.size != request.size) {
      table.reject(kSize, concat("is not the ", allocation.size, " bytes that were allocated"));
    }
    if (allocation.stream != request.stream) builder.record_stream(allocation, request.stream);
    builder.free(allocation);
  }
  return builder.finish();
}

}  // namespace
}  // namespace rmm_log

const CsvColumns kRmmColumns{rmm_log::kNames, 5};

Trace read_rmm_log(CsvTable& table) {
  return rmm_log::read(table);
}

}  // namespace tally
