#include "allocator/memory/idle_regions.h"

#include <algorithm>
#include <optional>
#include <set>

#include "allocator/heap/window.h"

namespace tally {
namespace {

/// One miss looks at no more, so that its time does not grow with the number of regions.
constexpr std::size_t kEnoughRegions = 64;

/// Nothing if it has a block, or memory that is paused or that a graph may use.
std::optional<Bytes> idle_bytes_of(const Extent& extent, const GraphMemory& graph_memory) {
  using enum RangeState;
  Bytes idle = 0;
  for (const Range* it = extent.first; it != nullptr; it = it->after) {
    if (it->state == kHole || it->state == kStale) continue;
    if ((it->state != kFree && it->state != kLeaving) || graph_memory.keeps(it->span())) return {};
    idle += it->size;
  }
  return idle;
}

}  // namespace

// The smallest that has enough pages. Failing that, a region with no addresses takes the largest.
Extent* IdleRegions::choose(const Miss& miss, Heap& heap) {
  const bool takes_any = miss.free_list.region != nullptr && holes_for(heap, miss).empty();
  const auto rank = [&](Bytes idle) { return idle >= miss.size ? idle : kUnlimited - 1 - idle; };
  Extent* best = nullptr;
  Bytes best_rank = kUnlimited;
  auto& regions = heap.holes;
  auto next = regions.upper_bound(last_looked_at_);
  for (std::size_t left = std::min(regions.size(), kEnoughRegions); left > 0; --left, ++next) {
    if (next == regions.end()) next = regions.begin();
    last_looked_at_ = next->first;
    if (next->first == nullptr || next->first == miss.free_list.region) continue;
    for (const Range* const hole : next->second[static_cast<std::size_t>(miss.zone)]) {
      if (hole->after != nullptr) continue;  // The last hole stands for its reservation.
      const std::optional<Bytes> idle = idle_bytes_of(*hole->extent, miss.graph_memory);
      if (!idle || (*idle < miss.size && !takes_any) || rank(*idle) >= best_rank) continue;
      best = hole->extent;
      best_rank = rank(*idle);
    }
  }
  return best;
}

void IdleRegions::hand_over_to(const Miss& miss, Heap& heap, StreamTable& streams) {
  const Region region = miss.free_list.region;
  if (heap.holes.size() > most_regions_) forget_empty(region, heap, streams);
  Extent* const extent = choose(miss, heap);
  if (extent == nullptr) return;
  // All that can throw comes first.
  RangeList& holes = holes_for(heap, miss);
  for (const Range* it = extent->first; it != nullptr; it = it->after) {
    if (it->free_list != nullptr) it->free_list->stream->free_lists(region);
  }
  for (Range* it = extent->first; it != nullptr; it = it->after) {
    if (is_hole(it)) {
      extent->holes->remove(it);
      holes.push(it);
    } else if (it->free_list != nullptr) {
      const RangeState state = it->state;
      heap.unlist(it);
      it->free_list = &it->free_list->stream->free_lists(region)[extent->band];
      heap.list(it, state);
    }
  }
  extent->holes = &holes;
  extent->region = region;
}

void IdleRegions::forget_empty(Region spared, Heap& heap, StreamTable& streams) {
  std::set<Region> in_use{nullptr, spared};
  for (const auto& [base, extent] : heap.extents) in_use.insert(extent.region);
  const auto is_empty = [&](Region it) { return !in_use.contains(it); };
  heap.stocked.drop_empty();
  for (StreamState& stream : streams) stream.forget_regions(is_empty);
  std::erase_if(heap.holes, [&](const auto& it) { return is_empty(it.first); });
  most_regions_ = 2 * heap.holes.size() + 16;
}

}  // namespace tally
