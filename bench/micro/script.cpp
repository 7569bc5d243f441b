#include "bench/micro/script.h"

#include <optional>
#include <utility>

#include "traces/readers/trace.h"

namespace tally::micro {

Script read_script(const std::string& path) {
  const Trace trace = read_trace(path);
  Script script{.name = trace.name, .peak = trace.device_peak};
  std::vector<std::optional<std::uint32_t>> slot_of(trace.blocks);
  std::vector<std::uint32_t> spare;
  const auto end_block = [&](std::optional<std::uint32_t>& slot) {
    if (!slot) return;
    script.calls.push_back({0, *slot});
    spare.push_back(*std::exchange(slot, std::nullopt));
  };
  for (const TraceEvent& event : trace.events) {
    if (event.op == TraceEvent::Op::kFree) end_block(slot_of[event.block]);
    if (event.op != TraceEvent::Op::kAlloc || event.size == 0) continue;
    if (spare.empty()) spare.push_back(script.slots++);
    slot_of[event.block] = spare.back();
    script.calls.push_back({event.size, spare.back(), event.stream});
    script.streams = std::max(script.streams, event.stream + 1);
    spare.pop_back();
  }
  for (auto& slot : slot_of) end_block(slot);
  return script;
}

}  // namespace tally::micro
