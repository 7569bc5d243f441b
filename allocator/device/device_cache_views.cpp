// The questions that a DeviceCache answers without changing anything.
#include "allocator/device/device_cache.h"
#include "allocator/device/layout.h"

namespace tally {
namespace {

using State = Range::State;

}  // namespace

bool DeviceCache::covers(Address address) {
  const DeviceLock lock(mutex_);
  return heap_.range_at(address) != nullptr;
}

std::optional<Placement> DeviceCache::locate(Address address) {
  const DeviceLock lock(mutex_);
  const Range* block = live_.find(address);
  if (block == nullptr) block = heap_.range_at(address);
  if (block == nullptr || block->state != State::kLive) return {};
  return placement_of(device_, journal_.tally(), *block);
}

std::vector<SegmentView> DeviceCache::layout(std::optional<PoolId> pool,
                                             const std::function<void()>& meanwhile) {
  const MappingLock mapping(mapping_mutex_.lock());
  const DeviceLock lock(mutex_);
  if (meanwhile) meanwhile();
  return layout_of(heap_, pool);
}

std::vector<Holder> DeviceCache::holders() {
  const DeviceLock lock(mutex_);
  return holders_of(heap_);
}

Bytes DeviceCache::largest_idle() {
  const MappingLock mapping(mapping_mutex_.lock());
  const DeviceLock lock(mutex_);
  Bytes largest = 0;
  streams_.for_each_free(0, [&](const Range* range) { largest = std::max(largest, range->size); });
  return std::max(largest, pager_.idle_bytes());
}

void DeviceCache::validate() {
  const MappingLock mapping(mapping_mutex_.lock());
  const DeviceLock lock(mutex_);
  std::map<State, Bytes> bytes = heap_.validate();
  Bytes held = pager_.table().held();
  for (const auto& [base, extent] : heap_.extents()) held += extent.paged ? 0 : extent.size;
  const Tally& tally = journal_.tally();
  require_invariant(bytes[State::kClaimed] == 0, "nothing stays claimed");
  require_invariant(bytes[State::kLive] == tally.allocated, "the ledger counts the live bytes");
  require_invariant(bytes[State::kPending] == tally.pending, "the ledger counts the pending bytes");
  require_invariant(held == tally.reserved, "the ledger counts the reserved bytes");
  const Statistics& statistics = journal_.statistics();
  std::array<Bytes, kBands> usable{};
  std::map<Place, Bytes> in_blocks;
  Bytes live_on_device = 0;
  for (const SegmentView& it : layout_of(heap_, {})) {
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
