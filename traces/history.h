// Turns the latest events of a job, and the blocks that are live after them, into a trace. It
// starts with the blocks that were live before the first event, which are found by undoing the
// events.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "accounting/event_reader.h"
#include "allocator/heap/views.h"
#include "traces/trace_lines.h"

namespace tally {

class HistoryWriter {
 public:
  using Layouts = std::map<Device, std::vector<SegmentView>>;

  /// Appends to `text`, which has the header.
  explicit HistoryWriter(std::string& text) : text_(text) {}

  /// Blocks under `least_block` bytes have no events, and count as having been live all along.
  /// Failed requests are left out, as it is not known how much room there was. With `is_partial`, a
  /// row says where the events begin.
  void add_history(std::span<const EventReader::Entry> events, const Layouts& at_end,
                   Bytes least_block, bool is_partial);
  /// One more event, at the time of the last.
  void add(const MemoryEvent& event) { add(event, time_, 0); }
  /// See TraceLines::add_note().
  void add_note(const Note& note, const MemoryEvent& subject) {
    lines_.add_note(note, subject, text_);
  }

 private:
  void add(MemoryEvent event, Nanos time, std::int32_t thread);

  std::string& text_;
  TraceLines lines_;
  Nanos time_{};
  std::map<std::pair<Device, PoolName>, PoolId> pools_;
};

}  // namespace tally
