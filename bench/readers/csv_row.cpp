#include "bench/readers/csv_row.h"

#include "accounting/text.h"

namespace tally {
namespace {

std::size_t closing_quote(std::string_view text) {
  std::size_t at = text.find('"', 1);
  while (at != text.npos && text.substr(at).starts_with("\"\"")) at = text.find('"', at + 2);
  return at;
}

}  // namespace

bool split_row(std::string_view line, char separator, std::vector<std::string_view>& fields) {
  fields.clear();
  for (;;) {
    while (line.starts_with(' ')) line.remove_prefix(1);
    const bool quoted = line.starts_with('"');
    const std::size_t close = quoted ? closing_quote(line) : 0;
    if (close == line.npos) return false;
    const std::size_t end = line.find(separator, close);
    const std::string_view field = trim_blanks(line.substr(0, end));
    if (quoted && field.size() != close + 1) return false;
    fields.push_back(quoted ? trim_blanks(field.substr(1, close - 1)) : field);
    if (end == line.npos) return true;
    line.remove_prefix(end + 1);
  }
}

}  // namespace tally
