#include "allocator/device/layout.h"

#include <algorithm>
#include <map>

#include "allocator/heap/pool.h"
#include "allocator/streams/stream_state.h"

namespace tally {
namespace {

using State = Range::State;

BlockView view_of(const Range& range) {
  BlockView view{.address = range.address, .size = range.size};
  if (!range.is_block()) return view;
  view.state = range.state == State::kLive ? BlockView::State::kLive : BlockView::State::kPending;
  view.requested = range.requested;
  view.stream = range.free_list->stream->handle();
  view.tag = range.tag;
  view.site = range.site;
  view.place = range.place;
  const StreamState& own = *range.free_list->stream;
  view.recorded = range.uses != nullptr || own.must_wait_for_own(range);
  return view;
}

Place place_of(const Range& range) {
  if (range.state != State::kSetAside) return range.place;
  return range.extent->on_host ? Place::kOverflowed : Place::kPaused;
}

void append(SegmentView& segment, const BlockView& block) {
  segment.size += block.size;
  // Pages are idle whichever stream last had them. In a segment such pieces count as gaps.
  if (segment.paged && block.state == BlockView::State::kFree && !segment.blocks.empty() &&
      segment.blocks.back().state == BlockView::State::kFree) {
    segment.blocks.back().size += block.size;
  } else if (block.size > 0) {
    segment.blocks.push_back(block);
  }
}

// A driver aligns a segment to less than the heap's unit, which leaves a sliver at each end.
void append_sliver(SegmentView& segment, Address until) {
  const Address from = segment.address + segment.size;
  append(segment, {.address = from, .size = until - from});
}

}  // namespace

std::vector<SegmentView> layout_of(const Heap& heap, std::optional<PoolId> pool) {
  std::vector<SegmentView> segments;
  for (const auto& [base, extent] : heap.extents()) {
    const PoolId owner = extent.pool != nullptr ? extent.pool->id : PoolId::kNone;
    if (pool.value_or(owner) != owner) continue;
    SegmentView* run = nullptr;
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      if (range->state == State::kHole || range->state == State::kStale) {
        run = nullptr;
        continue;
      }
      if (run == nullptr || run->place != place_of(*range)) {
        run = &segments.emplace_back(SegmentView{.address = extent.paged ? range->address : base,
                                                 .stream = extent.stream,
                                                 .small = extent.band == kSmallBand,
                                                 .paged = extent.paged,
                                                 .serial = extent.serial,
                                                 .pool = owner,
                                                 .pool_name = name_of(extent.pool),
                                                 .place = place_of(*range)});
        append_sliver(*run, range->address);
      }
      append(*run, view_of(*range));
    }
    if (run != nullptr && !extent.paged) append_sliver(*run, base + extent.size);
  }
  return segments;
}

std::vector<Holder> holders_of(const Heap& heap) {
  std::vector<Holder> holders;
  std::map<std::pair<Tag, Site>, std::size_t> places;
  for (const auto& [base, extent] : heap.extents()) {
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      if (range->state != State::kLive) continue;
      const auto [place, added] = places.try_emplace({range->tag, range->site}, holders.size());
      if (added) holders.push_back({range->tag, range->site});
      holders[place->second].requested += range->requested;
      ++holders[place->second].blocks;
    }
  }
  std::ranges::sort(holders, std::greater(), &Holder::requested);
  return holders;
}

Placement placement_of(Device device, const Tally& tally, const Range& block) {
  const Extent& extent = *block.extent;
  return {.device = device,
          .block = view_of(block),
          .paged = extent.paged,
          .pooled = extent.pool != nullptr && !extent.pool->ordinary,
          .pool_name = name_of(extent.pool),
          .base = extent.base,
          .span = extent.size,
          .allocated = tally.allocated,
          .reserved = tally.reserved,
          .region = extent.region};
}

}  // namespace tally
