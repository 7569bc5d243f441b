#include "traces/readers/trace.h"

#include "base/text.h"
#include "traces/readers/formats.h"

namespace tally {
namespace {

using namespace std::string_view_literals;

/// Files that are often handed over by mistake, by their first bytes, and what to do instead.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kOtherFiles{{
    {"PK\x03\x04", "a zip archive or a workbook; unpack it, or save the sheet as CSV"},
    {"\xD0\xCF\x11\xE0", "a workbook; save the sheet as CSV"},
    {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
    {"\xFD\x37zXZ", "compressed with xz; unpack it first"},
    {"BZh9", "compressed with bzip2; unpack it first"},
    {"\x1F\x8B", "gzipped twice; unpack it once"},
    {"\xFF\xFE\0\0"sv, "UTF-32; save it as UTF-8"},
    {"(dp", "a pickle of protocol 0; save it with protocol 2 to 5"},
    {"}q", "a pickle of protocol 1; save it with protocol 2 to 5"},
    {"version https://git-lfs", "a Git LFS pointer; fetch the file with git lfs pull"},
}};

/// A CSV file's title may begin with a bracket too, but does not go on as JSON does.
bool is_json(std::string_view start) {
  if (start.starts_with("\xEF\xBB\xBF")) start.remove_prefix(3);
  std::string opening;
  for (const char it : start) {
    if (opening.size() < 2 && " \t\r\n"sv.find(it) == std::string_view::npos) opening += it;
  }
  return opening == "{\"" || opening == "{}" || opening == "[{" || opening == "[]";
}

Trace read_any(Input& input) {
  const std::string start(input.peek(32).substr(0, 32));
  if (start.empty()) input.place().fail("not a trace: the file is empty");
  if (start.starts_with('\x80')) return read_snapshot(input);
  if (is_json(input.peek(256).substr(0, 256))) return read_chrome_trace(input);

  CsvTable table(input);
  const std::array kinds{kTraceColumns, kRmmColumns, kMinimallocColumns};
  const std::array readers{read_csv_trace, read_rmm_log, read_minimalloc};
  std::optional<std::size_t> kind;
  const auto refuse_if_known = [&] {
    for (const auto& [mark, what] : kOtherFiles) {
      if (start.starts_with(mark))
        FilePlace{input.place().file}.fail(concat("not a trace: it is ", what));
    }
  };
  try {
    kind = table.find_header(kinds);
  } catch (const TraceError&) {
    refuse_if_known();
    throw;
  }
  if (kind) return readers[*kind](table);
  refuse_if_known();
  FilePlace{input.place().file}.fail(
      "not a trace: it is no snapshot pickle or Chrome trace, and has no header "
      "time_us,op,id,size,stream (tallyalloc), Thread,Time,Action,Pointer,Size,Stream (RMM) or "
      "id,lower,upper,size (minimalloc), in UTF-8 or in UTF-16 with a byte-order mark");
}

std::string name_of(const std::string& path) {
  std::string name = path.substr(path.rfind('/') + 1);
  for (const std::string_view ending : {".gz", ".csv", ".json", ".pickle", ".pkl"}) {
    if (name.size() > ending.size() && name.ends_with(ending))
      name.resize(name.size() - ending.size());
  }
  return name;
}

}  // namespace

Trace read_trace(const std::string& path) {
  Input input(path);
  Trace trace = read_any(input);
  trace.name = name_of(path);
  return trace;
}

}  // namespace tally
