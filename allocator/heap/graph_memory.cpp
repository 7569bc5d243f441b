#include "allocator/heap/graph_memory.h"

#include <algorithm>

#include "allocator/heap/heap.h"

namespace tally {

bool GraphMemory::keeps(Span span) const {
  if (graphs_so_far() != settled_) return true;
  const auto after = spans_.lower_bound(span.to);
  return after != spans_.begin() && std::prev(after)->second.to > span.from;
}

std::vector<Span> GraphMemory::kept_parts(Span span) const {
  if (graphs_so_far() != settled_) return {span};
  std::vector<Span> parts;
  auto it = spans_.upper_bound(span.from);
  if (it != spans_.begin() && std::prev(it)->second.to > span.from) --it;
  for (; it != spans_.end() && it->first < span.to; ++it) {
    parts.push_back({std::max(span.from, it->first), std::min(span.to, it->second.to)});
  }
  return parts;
}

void GraphMemory::review(Heap& heap, absl::FunctionRef<bool()> capturing, NoteUse note_use) {
  const std::uint64_t graphs = graphs_so_far();
  if (graphs != settled_ && !capturing()) settle(heap, graphs);
  if (!spans_.empty()) forget_dead(heap, note_use);
}

void GraphMemory::settle(const Heap& heap, std::uint64_t graphs) {
  // Of any other capture it is not known when it began.
  const Epoch began = graphs - settled_ == announced_ ? began_ : 0;
  const auto was_in_use = [began](const Range* it) {
    if (it == nullptr || it->is_block()) return it != nullptr;
    const bool idle = it->state == RangeState::kFree || it->state == RangeState::kSetAside;
    return idle && (it->epoch >= began || it->extent->pool != nullptr);
  };
  for (const auto& [base, extent] : heap.extents) {
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      if (!was_in_use(it)) continue;
      const Address from = it->address;
      while (was_in_use(it->after)) it = it->after;
      add({from, it->end()});
    }
  }
  settled_ = graphs;
  announced_ = 0;
}

// What is kept already has an earlier first graph, which covers this one too.
void GraphMemory::add(Span span) {
  auto next = spans_.upper_bound(span.from);
  if (next != spans_.begin()) span.from = std::max(span.from, std::prev(next)->second.to);
  while (span.from < span.to) {
    const bool meets = next != spans_.end() && next->first < span.to;
    const Address to = meets ? next->first : span.to;
    if (span.from < to) {
      spans_.emplace_hint(next, span.from, Kept{to, settled_ + 1});
      latest_first_graph_ = settled_ + 1;
    }
    span.from = meets ? (next++)->second.to : span.to;
  }
}

void GraphMemory::forget_dead(Heap& heap, NoteUse note_use) {
  const std::uint64_t newest = gate_.newest_graph(*device_);
  if (newest >= latest_first_graph_) return;
  for (auto& [base, extent] : heap.extents) {
    for (Range* range = extent.first; range != nullptr; range = range->after) {
      auto span = spans_.lower_bound(range->end());
      for (; span != spans_.begin() && std::prev(span)->second.to > range->address; --span) {
        if (std::prev(span)->second.first_graph > newest) note_use(*range);
      }
    }
  }
  std::erase_if(spans_, [newest](const auto& it) { return it.second.first_graph > newest; });
  latest_first_graph_ = newest;
}

void GraphMemory::give_up(Span span) {
  for (auto after = spans_.lower_bound(span.to); after != spans_.begin();) {
    const auto last = std::prev(after);
    if (last->second.to <= span.from) return;
    if (last->second.to > span.to) after = spans_.emplace_hint(after, span.to, last->second);
    if (last->first < span.from) {
      last->second.to = span.from;
      return;
    }
    spans_.erase(last);
  }
}

}  // namespace tally
