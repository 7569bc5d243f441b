#include "allocator/device/device_views.h"

#include <algorithm>
#include <map>

namespace tally {
namespace {

BlockView view_of(const Range& range) {
  BlockView view{.address = range.address, .size = range.size};
  if (!range.is_block()) return view;
  view.state =
      range.state == RangeState::kLive ? BlockView::State::kLive : BlockView::State::kPending;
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
  if (range.state != RangeState::kSetAside) return range.place;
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

std::vector<SegmentView> layout_of(const Heap& heap, std::optional<PoolId> pool) {
  std::vector<SegmentView> segments;
  for (const auto& [base, extent] : heap.extents) {
    const PoolId owner = extent.pool != nullptr ? extent.pool->id : PoolId::kNone;
    if (pool.value_or(owner) != owner) continue;
    SegmentView* run = nullptr;
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      if (range->state == RangeState::kHole || range->state == RangeState::kStale) {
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

}  // namespace

std::vector<Holder> holders_of(const Heap& heap) {
  std::vector<Holder> holders;
  std::map<std::pair<Tag, Site>, std::size_t> places;
  for (const auto& [base, extent] : heap.extents) {
    for (const Range* range = extent.first; range != nullptr; range = range->after) {
      if (range->state != RangeState::kLive) continue;
      const auto [place, added] =
          places.try_emplace({range->tag, shown(range->site)}, holders.size());
      if (added) holders.push_back({range->tag, shown(range->site)});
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
          .pooled = extent.pool != nullptr,
          .pool_name = name_of(extent.pool),
          .base = extent.base,
          .span = extent.size,
          .allocated = tally.allocated,
          .reserved = tally.reserved,
          .region = extent.region};
}

// Under the mapping lock no range is in transit.
std::vector<SegmentView> DeviceViews::layout(std::optional<PoolId> pool,
                                             const std::function<void()>& meanwhile) {
  const MappingLock mapping(memory_.driver.mapping.lock());
  const DeviceLock lock(memory_.driver.mutex);
  if (meanwhile) meanwhile();
  return layout_of(memory_.heap, pool);
}

std::vector<std::vector<Address>> DeviceViews::sample_blocks(std::span<const Holder> of) {
  constexpr Bytes kSamples = 9;
  std::vector<std::vector<Address>> samples(of.size());
  std::vector<Bytes> passed(of.size());
  std::map<std::pair<Tag, Site>, std::size_t> places;
  for (std::size_t i = 0; i < of.size(); ++i) places[{of[i].tag, of[i].site}] = i;
  const DeviceLock lock(memory_.driver.mutex);
  for (const auto& [base, extent] : memory_.heap.extents) {
    for (const Range* it = extent.first; it != nullptr; it = it->after) {
      const auto place =
          it->state == RangeState::kLive ? places.find({it->tag, shown(it->site)}) : places.end();
      if (place == places.end()) continue;
      const std::size_t i = place->second;
      passed[i] += it->requested;
      while (samples[i].size() < kSamples &&
             passed[i] > (2 * samples[i].size() + 1) * of[i].requested / (2 * kSamples)) {
        samples[i].push_back(it->address);
      }
    }
  }
  return samples;
}

std::vector<Growing> DeviceViews::climbs() {
  const DeviceLock lock(memory_.driver.mutex);
  const Device device = memory_.driver.device;
  const auto found = leaks_.climbs();
  std::vector<Growing> all;
  for (const Holder& it : holders_of(memory_.heap)) {
    const auto climb = found.find({it.tag, it.site});
    all.push_back(
        {device, it, 0, climb != found.end() ? std::optional(climb->second) : std::nullopt});
  }
  // On an integrated GPU that would be every other program of the host.
  if (const std::optional<Climb> climb = tenancy_.climb();
      climb && !memory_.driver.info.integrated) {
    all.push_back({device,
                   {.requested = excess(memory_.driver.capacity, memory_.headroom.available)},
                   0,
                   climb,
                   true});
  }
  return all;
}

// Asking a device that has never held anything could give it a context.
DeviceShares DeviceViews::shares() {
  const DeviceLock lock(memory_.driver.mutex);
  const bool used = memory_.tally().reserved + memory_.journal.returned_in_all() > 0;
  return used ? tenancy_.shares() : DeviceShares{};
}

// Whole idle pages could be moved side by side.
Bytes DeviceViews::largest_idle() {
  const MappingLock mapping(memory_.driver.mapping.lock());
  const DeviceLock lock(memory_.driver.mutex);
  Bytes largest = 0;
  Bytes in_pages = 0;
  streams_.for_each_free(0, [&](const Range* it) TALLY_REQUIRES(mapping_lock) {
    largest = std::max(largest, it->size);
    if (it->extent->paged) in_pages += memory_.table.whole_pages_in(it->span()).size();
  });
  return std::max(largest, in_pages);
}

void DeviceViews::validate() {
  const MappingLock mapping(memory_.driver.mapping.lock());
  const DeviceLock lock(memory_.driver.mutex);
  using enum RangeState;
  std::map<RangeState, Bytes> bytes = memory_.heap.validate();
  Bytes held = memory_.table.held();
  for (const auto& [base, extent] : memory_.heap.extents) held += extent.paged ? 0 : extent.size;

  const Tally& tally = memory_.tally();
  require_invariant(bytes[kClaimed] == 0, "nothing stays claimed");
  require_invariant(bytes[kLive] == tally.allocated, "the ledger counts the live bytes");
  require_invariant(bytes[kPending] == tally.pending, "the ledger counts the pending bytes");
  require_invariant(held == tally.reserved, "the ledger counts the reserved bytes");

  const Statistics& statistics = memory_.journal.statistics();
  std::array<Bytes, kBands> usable{};
  std::map<Place, Bytes> in_blocks;
  Bytes live_on_device = 0;
  for (const SegmentView& it : layout_of(memory_.heap, {})) {
    if (it.place == Place::kDevice) usable[it.small ? kSmallBand : kLargeBand] += it.size;
    for (const BlockView& block : it.blocks) {
      if (block.state != BlockView::State::kFree) in_blocks[it.place] += block.size;
      if (block.state == BlockView::State::kLive && it.place == Place::kDevice)
        live_on_device += block.size;
    }
  }
  require_invariant(in_blocks[Place::kPaused] == tally.paused &&
                        in_blocks[Place::kOverflowed] == tally.overflowed,
                    "the ledger counts the bytes that are not on the device");
  require_invariant(
      statistics.blocks.live(BlockCounts::Unit::kBytes).all.current() == live_on_device &&
          statistics.blocks.active(BlockCounts::Unit::kBytes).all.current() ==
              in_blocks[Place::kDevice] &&
          statistics.reserved.all.current() == tally.reserved &&
          statistics.reserved.bands[kSmallBand].current() == usable[kSmallBand] &&
          statistics.reserved.bands[kLargeBand].current() == usable[kLargeBand],
      "the statistics agree with the ledger and the heap");
}

}  // namespace tally
