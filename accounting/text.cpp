#include "accounting/text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

namespace tally {
namespace {

/// Characters, not bytes: UTF-8 continuation bytes take no column.
std::size_t width(std::string_view text) {
  return static_cast<std::size_t>(
      std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xC0) != 0x80; }));
}

}  // namespace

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
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7F) {
      result += {'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    } else {
      result += c;
    }
  }
  return result;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return concat("'", printable(text.substr(0, kLongest)), text.size() > kLongest ? "...'" : "'");
}

bool wants_colour(std::FILE* file) {
  const char* const refusal = std::getenv("NO_COLOR");
  return (refusal == nullptr || *refusal == '\0') && isatty(fileno(file)) == 1;
}

std::string format_table(std::span<const Row> rows, bool colour) {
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
      line += i > 0 ? concat("  ", padding, row[i])
                    : concat(header ? row[i] : paint("36", row[i]), padding);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    table += (&row == rows.data() ? paint("1", line) : line) + '\n';
  }
  return table;
}

}  // namespace tally
