// Turns events into the lines of a trace in the newest format (docs/traces.md). Not thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

#include "accounting/memory_event.h"
#include "base/nanos.h"
#include "traces/format.h"

namespace tally {

class TraceLines {
 public:
  /// Appends the event's line to `text`, if its kind has one. `thread` is any number for its
  /// thread.
  void add(const MemoryEvent& event, Nanos time, std::uint64_t thread, std::string& text);
  /// The same for a line that stands for no event, with the device and the holder of `subject`.
  void add_note(const Note& note, const MemoryEvent& subject, std::string& text);

 private:
  TraceRow row_for(const MemoryEvent& event);
  TraceRow with_holder(TraceRow row, const MemoryEvent& event);
  void write(TraceRow row, const MemoryEvent& event, std::string& text);
  std::uint64_t number_of(std::uintptr_t stream);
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
