#include "command/replay/timing.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/text.h"

namespace tally {
namespace {

// These keep the simulated clock, which counts nanoseconds, from overflowing.
constexpr double kLargestFactor = 1000;
constexpr double kMostMicroseconds = 1e6;
constexpr double kMostLagSeconds = 3600;

constexpr std::size_t kLargestReport = kMiB;

[[noreturn]] void reject_report(const std::string& path, std::string_view why) {
  throw Error(Errc::kInvalidArgument, "--prices: ", printable(path), " ", why);
}

nlohmann::json read_report(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kLargestReport + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    throw Error(Errc::kInvalidArgument,
                "--prices takes h200, a100, rtx4050, a factor such as 5x, or a report of doctor "
                "--json, but ",
                quote(path), " cannot be read: ", lower(std::generic_category().message(errno)));
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (text.size() > kLargestReport)
    reject_report(path, "is over 1 MiB, which no report of doctor is");
  return nlohmann::json::parse(text, nullptr, false);
}

/// A call that the report lacks keeps the H200's price.
Prices prices_in_report(const std::string& path) {
  const nlohmann::json report = read_report(path);
  if (report.is_discarded()) reject_report(path, "is not whole JSON in UTF-8");
  if (!report.contains("driver_calls") || !report["driver_calls"].is_array()) {
    reject_report(path, "is no report of doctor --json: it has no list driver_calls");
  }
  if (report["driver_calls"].empty()) reject_report(path, "has no timings: doctor timed no GPU");
  Prices prices;
  for (const nlohmann::json& row : report["driver_calls"]) {
    if (!row.contains("call") || !row["call"].is_string())
      reject_report(path, "has a timing with no call");
    const auto& name = row["call"].get_ref<const std::string&>();
    const auto* const call = std::ranges::find(kCallNames, name);
    if (call == kCallNames.end()) reject_report(path, concat("has the unknown call ", quote(name)));
    const bool is_number = row.contains("measured_us") && row["measured_us"].is_number();
    const double price = is_number ? row["measured_us"].get<double>() : -1;
    if (price < 0 || price > kMostMicroseconds) {
      reject_report(path, concat("needs a measured_us from 0 to a million for ", name));
    }
    prices.set(static_cast<Call>(call - kCallNames.begin()), price);
  }
  return prices;
}

/// The number before `unit`, if `text` is just those two.
std::optional<double> number_in(std::string_view text, std::string_view unit) {
  if (!text.ends_with(unit)) return {};
  return parse_number<double>(trim_blanks(text.substr(0, text.size() - unit.size())));
}

Prices read_prices(const std::string& text) {
  if (const std::optional<Prices> named = Prices::of_gpu(lower(text))) return *named;
  const std::optional<double> factor = number_in(lower(text), "x");
  if (!factor) return prices_in_report(text);
  if (*factor > 0 && *factor <= kLargestFactor) return Prices().times(*factor);
  throw Error(Errc::kInvalidArgument, "--prices takes a factor above 0 and up to 1000x, not ",
              quote(text));
}

Nanos read_lag(const std::string& text) {
  if (text == "0") return {};
  for (const auto& [unit, seconds] : {std::pair("us", 1e-6), {"ms", 1e-3}, {"s", 1.0}}) {
    const double lag = number_in(lower(text), unit).value_or(-1) * seconds;
    if (lag >= 0 && lag <= kMostLagSeconds)
      return std::chrono::round<Nanos>(std::chrono::duration<double>(lag));
  }
  throw Error(Errc::kInvalidArgument,
              "--lag takes a time of up to an hour in us, ms or s, such as 5ms, not ", quote(text));
}

}  // namespace

Timing read_timing(const std::optional<std::string>& prices,
                   const std::optional<std::string>& lag) {
  Timing timing;
  if (prices) {
    timing.prices = read_prices(*prices);
    timing.note = concat(", with the prices ", quote(*prices));
  }
  if (lag) {
    timing.lag = read_lag(*lag);
    timing.note += concat(prices ? " and" : ", with", " a lag of ", printable(*lag));
  }
  return timing;
}

}  // namespace tally
