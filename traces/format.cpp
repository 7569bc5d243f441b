#include "traces/format.h"

#include "base/text.h"

namespace tally {

std::string trace_header(std::optional<bool> pages, int version) {
  std::string text = version > 1 ? concat(kTraceMark, version, "\n") : "";
  if (version > 2 && pages) text += concat(kTraceOrigin, *pages ? "pages\n" : "segments\n");
  return concat(text, "time_us,op,id,size,stream", version > 1 ? ",device,thread,pool" : "",
                version > 2 ? ",region,tag,line\n" : "\n");
}

void append_row(std::string& text, const TraceRow& row, int version) {
  const auto cell = [](TraceRow::Number number) { return number ? concat(*number) : ""; };
  std::string line =
      concat(std::chrono::duration_cast<std::chrono::microseconds>(row.time).count(), ",", row.op,
             ",", cell(row.id), ",", cell(row.size), ",", cell(row.stream));
  if (version > 1)
    line += concat(",", row.device, ",", row.thread, ",", row.pool != 0 ? concat(row.pool) : "");
  if (version > 2) line += concat(",", row.region, ",", row.tag, ",", row.line);
  text += line += '\n';
}

std::string trace_cell(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  constexpr std::string_view kInside = "0123456789./:-<> ";
  std::string cell;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const char it = name[i];
    const bool letter = (it >= 'a' && it <= 'z') || (it >= 'A' && it <= 'Z') || it == '_';
    const bool inside = i > 0 && (it != ' ' || i + 1 < name.size());
    const auto byte = static_cast<unsigned char>(it);
    if (letter || (inside && kInside.find(it) != kInside.npos)) {
      cell += it;
    } else {
      cell += {'%', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return cell;
}

}  // namespace tally
