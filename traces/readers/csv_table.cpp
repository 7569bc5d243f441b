#include "traces/readers/csv_table.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/text.h"

namespace tally {
namespace {

constexpr int kMostLinesBeforeHeader = 100;
constexpr int kMostBlankRows = 1 << 24;
constexpr std::size_t kLongestRow = kMiB;
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

std::size_t closing_quote(std::string_view text) {
  std::size_t at = text.find('"', 1);
  while (at != text.npos && text.substr(at).starts_with("\"\"")) at = text.find('"', at + 2);
  return at;
}

inline std::string_view trim(std::string_view field) {
  const auto plain = [](char c) { return static_cast<signed char>(c) > ' '; };
  if (field.empty() || (plain(field.front()) && plain(field.back()))) return field;
  field = trim_blanks(field);
  while (field.starts_with(kNoBreakSpace)) field = trim_blanks(field.substr(2));
  while (field.ends_with(kNoBreakSpace)) field = trim_blanks(field.substr(0, field.size() - 2));
  return field;
}

std::string column_name(std::string_view field) {
  std::string name = lower(field);
  std::ranges::replace_if(name, [](char c) { return c == ' ' || c == '-'; }, '_');
  return name;
}

}  // namespace

CsvTable::Split CsvTable::split(std::string_view line) {
  fields_.clear();
  for (;;) {
    while (line.starts_with(' ')) line.remove_prefix(1);
    const bool quoted = line.starts_with('"');
    std::size_t end = quoted ? closing_quote(line) : 0;
    if (end == line.npos) return Split::kOpenQuote;
    const std::size_t close = end;
    while (end < line.size() && line[end] != separator_) ++end;
    const std::string_view field = trim(line.substr(0, end));
    if (quoted && field.size() != close + 1) return Split::kStrayQuote;
    fields_.push_back(quoted ? trim(field.substr(1, close - 1)) : field);
    if (end == line.size()) return Split::kDone;
    line.remove_prefix(end + 1);
  }
}

std::optional<std::size_t> CsvTable::find_header(std::span<const CsvColumns> kinds) {
  while (titles_.size() <= kMostLinesBeforeHeader) {
    const auto line = lines_.next();
    if (!line) break;
    for (const char separator : {',', ';', '\t', '|'}) {
      separator_ = separator;
      if (split(*line) != Split::kDone) continue;
      for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        if (match_header(kinds[kind])) return kind;
      }
    }
    titles_.emplace_back(*line);
  }
  return {};
}

bool CsvTable::match_header(const CsvColumns& columns) {
  names_ = columns.names;
  positions_.assign(names_.size(), kAbsent);
  std::string_view repeated;
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    const auto name = std::ranges::find(names_, column_name(fields_[i]));
    if (name == names_.end()) continue;
    std::size_t& position = positions_[static_cast<std::size_t>(name - names_.begin())];
    if (position != kAbsent) repeated = *name;
    position = i;
  }
  // Two names may be another kind's, or words of a title.
  const auto wanted = std::span(positions_).first(columns.required);
  if (std::ssize(wanted) - std::ranges::count(wanted, kAbsent) < 3) return false;
  if (!repeated.empty()) fail(concat("the header has the column '", repeated, "' twice"));
  for (std::size_t i = 0; i < columns.required; ++i) {
    if (!has(i)) fail(concat("the header has no column '", names_[i], "'"));
  }
  narrowest_ = width_ = fields_.size();
  return true;
}

void CsvTable::read_row(std::string_view line) {
  Split result = split(line);
  if (result == Split::kDone) return;
  const std::uint64_t first_line = place_.line;
  for (joined_ = line; result == Split::kOpenQuote && joined_.size() <= kLongestRow;) {
    const auto more = lines_.next();
    if (!more) break;
    joined_ += concat("\n", *more);
    if (std::ranges::count(*more, '"') % 2 != 0) result = split(joined_);
  }
  if (result == Split::kDone) return;
  place_.line = first_line;
  fail("a field has a stray or unclosed quote");
}

bool CsvTable::next() {
  for (int blanks = 0; blanks <= kMostBlankRows; ++blanks) {
    const auto line = lines_.next();
    if (!line) return false;
    read_row(*line);
    const std::size_t written = fields_.size();
    while (!fields_.empty() && fields_.back().empty()) fields_.pop_back();
    if (fields_.empty()) continue;
    if (fields_.size() > width_)
      fail(concat(fields_.size(), " fields, but the header has ", width_));
    // "free,12" could be the start of "free,123,,".
    if (!lines_.ended() && written < narrowest_) {
      fail(concat("the file is cut off: its last line has ", written, " of ", width_,
                  " fields and no line ending"));
    }
    narrowest_ = std::min(narrowest_, written);
    return true;
  }
  fail("more than 2^24 blank lines in a row");
}

std::string_view CsvTable::required(std::size_t column) const {
  const std::string_view field = text(column);
  if (field.empty()) fail(concat(names_[column], " is missing; is the line cut off?"));
  return field;
}

std::uint64_t CsvTable::number(std::size_t column) const {
  std::string_view digits = required(column);
  if (const auto value = parse_number<std::uint64_t>(digits)) return *value;
  // Spreadsheets and data frames write 1024 as 1024.0. Three zeros may be a thousands separator.
  if (const std::size_t point = digits.find_first_of(".,"); point != digits.npos) {
    const std::string_view decimals = digits.substr(point + 1);
    if ((decimals.size() != 3 || point > 3 || digits.starts_with('0')) &&
        decimals.find_first_not_of('0') == digits.npos) {
      digits = digits.substr(0, point);
    }
  }
  if (const auto value = parse_number<std::uint64_t>(digits)) return *value;
  const bool rounded = digits.find_first_of("eE") != digits.npos && parse_number<double>(digits);
  reject(column, rounded ? "may have lost digits; save the column as plain numbers"
                         : "is not a whole number below 2^64 in plain digits, with no separators");
}

std::size_t CsvTable::one_of(std::size_t column, std::span<const std::string_view> words) const {
  auto word = std::ranges::find(words, required(column));
  if (word == words.end()) word = std::ranges::find(words, lower(text(column)));
  if (word != words.end()) return static_cast<std::size_t>(word - words.begin());
  std::string list;
  for (const std::string_view it : words) list += concat(list.empty() ? "" : ", ", it);
  reject(column, concat("is none of ", list));
}

void CsvTable::reject(std::size_t column, std::string_view which) const {
  fail(concat(names_[column], " is ", quote(text(column)), ", which ", which));
}

}  // namespace tally
