// Turns events into the lines of a trace of format version 3 (docs/traces.md). Not thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

#include "accounting/memory_event.h"
#include "base/nanos.h"

namespace tally {

inline constexpr std::string_view kTraceMark = "# tallyalloc trace ";
inline constexpr int kTraceVersion = 4;
/// A second title line, which goes on with "pages" or "segments".
inline constexpr std::string_view kTraceOrigin = "# recorded under tallyalloc with ";
inline constexpr std::string_view kTraceHeader =
    "time_us,op,id,size,stream,device,thread,pool,region,tag,line\n";

/// A name as a cell: percent-encoded, so that it can neither end the cell or the line, nor be a
/// formula or a number to a spreadsheet.
std::string trace_cell(std::string_view name);

class TraceLines {
 public:
  static std::string header(bool pages);

  /// Appends the event's line to `text`, if its kind has one. `thread` is any number for its
  /// thread.
  void add(const MemoryEvent& event, Nanos time, std::uint64_t thread, std::string& text);
  /// The same for a line that stands for no event, and has at most a size and a holder.
  void add_note(std::string_view op, const MemoryEvent& subject, std::string& text);

 private:
  struct Row {
    std::string_view op;
    std::string id;
    std::string size;
    std::string stream;
    bool with_holder = false;
  };

  Row row_for(const MemoryEvent& event);
  void write(const Row& row, const MemoryEvent& event, std::size_t thread, std::string& text);
  std::string number_of(std::uintptr_t stream);
  const std::string& cell_of(const std::string* name);

  Nanos time_{};
  std::uint64_t last_id_ = 0;
  std::uint64_t last_step_ = 0;
  std::unordered_map<std::uint64_t, std::uint64_t> ids_by_address_;
  std::unordered_map<std::uintptr_t, std::size_t> streams_{{0, 0}};
  std::unordered_map<std::uint64_t, std::size_t> threads_;
  std::unordered_map<const std::string*, std::string> cells_{{nullptr, ""}};
};

}  // namespace tally
