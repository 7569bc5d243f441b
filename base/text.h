// Text helpers for messages and tables. None depends on the process's locale.
#pragma once

#include <atomic>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace tally {

/// Joins strings and integers.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

/// The number that is the whole of `text`.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return {};
  return value;
}

/// "1 block", "2 blocks".
std::string count_of(std::uint64_t count, std::string_view noun);
/// Such as "0x7f00".
std::string hex(std::uint64_t number);
std::string fixed(double value, int decimals);
std::string lower(std::string_view text);
std::string_view trim_blanks(std::string_view text);

/// `text` with control characters, and bytes that are not UTF-8, spelled out: it can neither steer
/// a terminal nor fail to decode.
std::string printable(std::string_view text);

/// A user's text for a message: printable, in quotes, and cut short if long.
std::string quote(std::string_view text);

/// Prints one line on standard error, as "tallyalloc: message", with the rank and the host in a
/// distributed job.
void tell_user(std::string_view message) noexcept;

/// The same for a message that is given only once, as `told` remembers.
template <typename... Parts>
void tell_once(std::atomic_flag& told, const Parts&... parts) noexcept {
  try {
    if (!told.test_and_set()) tell_user(concat(parts...));
  } catch (const std::bad_alloc&) {
    told.clear();
  }
}

/// Whether `file` is a terminal and the user has not set NO_COLOR.
bool wants_colour(std::FILE* file);

using Row = std::vector<std::string>;

/// Aligned columns, the first `labels` to the left and the rest to the right. The first row is the
/// header.
std::string format_table(std::span<const Row> rows, bool colour, std::size_t labels = 1);

}  // namespace tally
