#include "traces/trace_lines.h"

namespace tally {

void TraceLines::add(const MemoryEvent& event, Nanos time, std::uint64_t thread,
                     std::string& text) {
  TraceRow row = row_for(event);
  if (row.op.empty()) return;
  time_ = time;
  row.thread = threads_.try_emplace(thread, threads_.size()).first->second;
  write(row, event, text);
}

void TraceLines::add_note(const Note& note, const MemoryEvent& subject, std::string& text) {
  const std::string cell = trace_cell(note.text);
  write(with_holder({.op = note.op, .id = note.id, .size = note.size, .region = cell}, subject),
        subject, text);
}

TraceRow TraceLines::row_for(const MemoryEvent& event) {
  using Kind = MemoryEvent::Kind;
  const auto sized = [&](std::string_view op) { return TraceRow{.op = op, .size = event.size}; };
  const auto of_live_block = [&](std::string_view op) {
    const auto found = ids_by_address_.find(event.address);
    return found != ids_by_address_.end() ? TraceRow{.op = op, .id = found->second} : TraceRow{};
  };
  switch (event.kind) {
    case Kind::kAllocate:
      ids_by_address_[event.address] = ++last_id_;
      return with_holder({{}, "alloc", last_id_, event.requested, number_of(event.named.stream)},
                         event);
    case Kind::kFree:
      return {.op = "free", .id = ids_by_address_.extract(event.address).mapped()};
    case Kind::kRecordStream:
      return {{}, "record_stream", ids_by_address_.at(event.address), {}, number_of(event.stream)};
    case Kind::kOutOfMemory:
      return with_holder({{}, "fail", {}, event.size, number_of(event.stream)}, event);
    case Kind::kStep:  // Each device reports it.
      return {.op = std::exchange(last_step_, event.size) != event.size ? "step" : ""};
    case Kind::kReleaseRequest:
    case Kind::kPause:

      return {.op = "release"};
    case Kind::kPoolCreate:
      return {.op = "pool_create"};
    case Kind::kPoolRelease:
      return {.op = "pool_release"};
    case Kind::kLimit:
      return sized("limit");
    case Kind::kPauseBlock:
      return of_live_block("pause");
    case Kind::kDropBlock:
      return of_live_block("drop");
    case Kind::kResumeBlock:
      return of_live_block("resume");
    case Kind::kBringBack:
      return sized("bring_back");
    default:
      return {};
  }
}

TraceRow TraceLines::with_holder(TraceRow row, const MemoryEvent& event) {
  if (event.tag != nullptr) row.tag = cell_of(&event.tag->path);
  if (event.site != nullptr) row.line = cell_of(&shown(event.site)->text);
  return row;
}

void TraceLines::write(TraceRow row, const MemoryEvent& event, std::string& text) {
  const std::string device = to_string(event.device);
  row.time = time_;
  row.device = device;
  row.pool = static_cast<std::uint64_t>(event.named.pool);
  if (row.region.empty()) row.region = cell_of(event.named.region);
  append_row(text, row);
}

std::uint64_t TraceLines::number_of(std::uintptr_t stream) {
  return streams_.try_emplace(stream, streams_.size()).first->second;
}

const std::string& TraceLines::cell_of(const std::string* name) {
  const auto known = cells_.find(name);
  return known != cells_.end() ? known->second : cells_[name] = trace_cell(*name);
}

}  // namespace tally
