#include "base/bytes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.h"

namespace tally {
namespace {

std::optional<Bytes> unit_size(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "ib" || rest == "b")) return {};
  Bytes size = 1;
  for (std::size_t i = 0; i <= power; ++i) size *= rest == "b" ? 1000 : kKiB;
  return size;
}

}  // namespace

std::string format_bytes(Bytes size, Bytes largest_unit) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB"};
  auto value = static_cast<double>(size);
  std::size_t unit = 0;
  for (Bytes next = kKiB; value >= 1024 && next <= std::min(largest_unit, kTiB); next *= kKiB) {
    value /= 1024;
    ++unit;
  }
  return fixed(value, 2) + kUnits[unit];
}

std::optional<Bytes> parse_bytes(std::string_view text) {
  text = trim_blanks(text);
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  const std::optional<Bytes> unit = unit_size(lower(trim_blanks(text.substr(number.size()))));
  if (!unit) return {};
  if (const auto whole = parse_number<Bytes>(number)) {
    if (*whole > kUnlimited / *unit) return {};
    return *whole * *unit;
  }
  const auto real = parse_number<double>(number);
  if (!real || *unit == 1) return {};
  const double size = std::round(*real * static_cast<double>(*unit));
  if (size >= 0x1p64) return {};
  return static_cast<Bytes>(size);
}

}  // namespace tally
