#include "base/text.h"

#include "base/job.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

namespace tally {
namespace {

/// Characters, not bytes: UTF-8 continuation bytes take no column.
std::size_t width(std::string_view text) {
  return static_cast<std::size_t>(
      std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; }));
}

/// The length of the character that `text` starts with, or 0 for a control or a malformed one.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > std::min<std::size_t>(4, text.size())) return 0;
  char32_t code = lead & (0x7FU >> length);
  for (const char c : text.substr(1, length - 1)) {
    if ((c & 0xC0) != 0x80) return 0;
    code = code << 6 | (c & 0x3F);
  }
  constexpr std::array<char32_t, 3> kLeast{0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  const bool ends_a_line = code == 0x2028 || code == 0x2029;
  return code >= kLeast[length - 2] && code <= 0x10FFFF && !surrogate && !ends_a_line ? length : 0;
}

}  // namespace

std::string count_of(std::uint64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string hex(std::uint64_t number) {
  std::array<char, 16> digits{};
  return "0x" + std::string(digits.data(),
                            std::to_chars(digits.data(), digits.data() + 16, number, 16).ptr);
}

std::string fixed(double value, int decimals) {
  std::array<char, 400> buffer{};
  char* const begin = buffer.data();
  return {
      begin,
      std::to_chars(begin, begin + buffer.size(), value, std::chars_format::fixed, decimals).ptr};
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim_blanks(std::string_view text) {
  const auto blank = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (!text.empty() && blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    const auto byte = static_cast<unsigned char>(text.front());
    result += length > 0 ? std::string(text.substr(0, length))
                         : std::string{'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return result;
}

std::string quote(std::string_view text) {
  std::size_t end = 80;
  while (end < text.size() && end < 83 && (text[end] & 0xC0) == 0x80) ++end;  // a whole character
  return concat("'", printable(text.substr(0, end)), text.size() > end ? "...'" : "'");
}

void tell_user(std::string_view message) noexcept {
  std::array<char, 300> origin{};
  if (const std::optional<std::uint64_t> rank = job_rank()) {
    std::snprintf(origin.data(), origin.size(), " [rank %ju on %s]", std::uintmax_t{*rank},
                  host_name().data());
  }
  std::fprintf(stderr, "tallyalloc: %.*s%s\n", static_cast<int>(message.size()), message.data(),
               origin.data());
}

bool wants_colour(std::FILE* file) {
  const char* const refusal = std::getenv("NO_COLOR");
  return (refusal == nullptr || *refusal == '\0') && isatty(fileno(file)) == 1;
}

std::string format_table(std::span<const Row> rows, bool colour, std::size_t labels) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width(row[i]));
  }
  const auto paint = [colour](std::string_view code, const std::string& cell) {
    return colour ? concat("\x1b[", code, "m", cell, "\x1b[0m") : cell;
  };
  std::string table;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - width(row[i]), ' ');
      const bool header = &row == rows.data();
      const std::string cell = i > 0 || header ? row[i] : paint("36", row[i]);
      line += concat(i > 0 ? "  " : "", i < labels ? cell + padding : padding + cell);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    table += (&row == rows.data() ? paint("1", line) : line) + '\n';
  }
  return table;
}

}  // namespace tally
