// The questions that a DeviceCache answers without changing anything.
#include "allocator/device_cache.h"
#include "allocator/layout.h"

namespace tally {
namespace {

using State = Range::State;

}  // namespace

bool DeviceCache::covers(Address address) {
  const Lock lock(mutex_);
  return store_.heap.range_at(address) != nullptr;
}

Range* DeviceCache::live_block(Address address) {
  if (Range* const block = live_.find(address)) return block;
  Range* const range = store_.heap.range_at(address);
  return range != nullptr && range->state == State::kLive ? range : nullptr;
}

std::optional<Placement> DeviceCache::locate(Address address) {
  const Lock lock(mutex_);
  const Range* const block = live_block(address);
  if (block == nullptr) return {};
  return placement_of(store_, *block);
}

std::vector<SegmentView> DeviceCache::layout(std::optional<PoolId> pool,
                                             const std::function<void()>& meanwhile) {
  const Lock mapping(store_.mapping_mutex);
  const Lock lock(mutex_);
  if (meanwhile) meanwhile();
  return layout_of(store_, pool);
}

std::vector<Holder> DeviceCache::holders() {
  const Lock lock(mutex_);
  return holders_of(store_);
}

Bytes DeviceCache::largest_idle() {
  const Lock mapping(store_.mapping_mutex);
  const Lock lock(mutex_);
  Bytes largest = 0;
  store_.for_each_free(0, [&](const Range* range) { largest = std::max(largest, range->size); });
  return std::max(largest, pager_.idle_pages());
}

void DeviceCache::validate() {
  const Lock mapping(store_.mapping_mutex);
  const Lock lock(mutex_);
  std::map<State, Bytes> bytes = store_.heap.validate();
  Bytes held = pager_.table().held();
  for (const auto& [base, region] : store_.heap.regions()) held += region.paged ? 0 : region.size;
  const Tally& tally = store_.tally;
  require_invariant(bytes[State::kClaimed] == 0, "nothing stays claimed");
  require_invariant(bytes[State::kLive] == tally.allocated, "the ledger counts the live bytes");
  require_invariant(bytes[State::kPending] == tally.pending, "the ledger counts the pending bytes");
  require_invariant(held == tally.reserved, "the ledger counts the reserved bytes");
  const Census& census = store_.census;
  std::array<Bytes, kBands> usable{};
  for (const SegmentView& it : layout_of(store_, {}))
    usable[it.small ? kSmallBand : kLargeBand] += it.size;
  require_invariant(
      census.blocks.live(BlockCounts::Unit::kBytes).all.current() == tally.allocated &&
          census.blocks.active(BlockCounts::Unit::kBytes).all.current() ==
              tally.allocated + tally.pending &&
          census.reserved.all.current() == tally.reserved &&
          census.reserved.bands[kSmallBand].current() == usable[kSmallBand] &&
          census.reserved.bands[kLargeBand].current() == usable[kLargeBand],
      "the census agrees with the ledger and the heap");
}

}  // namespace tally
