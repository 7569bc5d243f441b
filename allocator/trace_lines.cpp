#include "allocator/trace_lines.h"

#include "base/text.h"

namespace tally {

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

std::string TraceLines::header(bool pages) {
  return concat(kTraceMark, kTraceVersion, "\n", kTraceOrigin, pages ? "pages\n" : "segments\n",
                kTraceHeader);
}

void TraceLines::add(const MemoryEvent& event, Nanos time, std::uint64_t thread,
                     std::string& text) {
  const Row row = row_for(event);
  if (row.op.empty()) return;
  time_ = time;
  write(row, event, threads_.try_emplace(thread, threads_.size()).first->second, text);
}

void TraceLines::add_note(std::string_view op, const MemoryEvent& subject, std::string& text) {
  write({op, "", subject.size > 0 ? concat(subject.size) : "", "", true}, subject, 0, text);
}

TraceLines::Row TraceLines::row_for(const MemoryEvent& event) {
  using Kind = MemoryEvent::Kind;
  const auto sized = [&](std::string_view op) { return Row{op, "", concat(event.size)}; };
  const auto of_live_block = [&](std::string_view op) {
    const auto found = ids_by_address_.find(event.address);
    return found != ids_by_address_.end() ? Row{op, concat(found->second)} : Row{};
  };
  switch (event.kind) {
    case Kind::kAllocate:
      ids_by_address_[event.address] = ++last_id_;
      return {"alloc", concat(last_id_), concat(event.requested), number_of(event.named.stream),
              true};
    case Kind::kFree:
      return {"free", concat(ids_by_address_.extract(event.address).mapped())};
    case Kind::kRecordStream:
      return {"record_stream", concat(ids_by_address_.at(event.address)), "",
              number_of(event.stream)};
    case Kind::kOutOfMemory:
      return {"fail", "", concat(event.size), number_of(event.stream), true};
    case Kind::kStep:  // Each device reports it.
      return {std::exchange(last_step_, event.size) != event.size ? "step" : ""};
    case Kind::kReleaseRequest:
    case Kind::kPause:
    case Kind::kPauseAndDrop:
      return {"release"};
    case Kind::kPoolCreate:
      return {"pool_create"};
    case Kind::kPoolRelease:
      return {"pool_release"};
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

void TraceLines::write(const Row& row, const MemoryEvent& event, std::size_t thread,
                       std::string& text) {
  const PoolId pool = event.named.pool;
  const std::string* const tag =
      row.with_holder && event.tag != nullptr ? &event.tag->path : nullptr;
  const std::string* const line =
      row.with_holder && event.site != nullptr ? &event.site->text : nullptr;
  text += concat(std::chrono::duration_cast<std::chrono::microseconds>(time_).count(), ",", row.op,
                 ",", row.id, ",", row.size, ",", row.stream, ",", to_string(event.device), ",",
                 thread, ",", pool == PoolId::kNone ? "" : concat(static_cast<std::uint64_t>(pool)),
                 ",", cell_of(event.named.region), ",", cell_of(tag), ",", cell_of(line), "\n");
}

std::string TraceLines::number_of(std::uintptr_t stream) {
  return concat(streams_.try_emplace(stream, streams_.size()).first->second);
}

const std::string& TraceLines::cell_of(const std::string* name) {
  const auto known = cells_.find(name);
  return known != cells_.end() ? known->second : cells_[name] = trace_cell(*name);
}

}  // namespace tally
