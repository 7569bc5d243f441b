#include "command/analysis/notes.h"

#include <algorithm>

#include "base/text.h"

namespace tally {

const TraceNote* find_note(const Trace& trace, std::string_view op) {
  const auto found = std::ranges::find(trace.notes, op, &TraceNote::op);
  return found != trace.notes.end() ? &*found : nullptr;
}

std::string keeper_of(const Trace& trace, std::uint32_t stack) {
  for (const TraceNote& it : trace.notes) {
    if (it.op == "keeper" && it.stack == stack) return printable(it.text);
  }
  return "";
}

std::string keeper_sentence(const Trace& trace, std::uint32_t stack) {
  const std::string keeper = keeper_of(trace, stack);
  return keeper.empty() ? "" : concat(" It is kept by ", keeper, ".");
}

DeviceShares shares_of(const Trace& trace) {
  DeviceShares shares;
  std::size_t neighbours = 0;
  for (const TraceNote& it : trace.notes) {
    if (it.op == "neighbour" && neighbours < shares.neighbours.size()) {
      DeviceShares::Neighbour& process =
          shares.neighbours[neighbours++] = {.pid = *it.id, .bytes = *it.size};
      process.name.set(it.text);
    }
    for (const auto& [key, field] : kShareFields) {
      if (it.op == "share" && it.text == key) shares.*field = *it.size;
    }
  }
  for (const DeviceShares::Part& it : shares.parts()) shares.total += it.bytes;
  return shares;
}

}  // namespace tally
