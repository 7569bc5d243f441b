#include "allocator/checkpoint.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "allocator/allocator.h"

namespace tally {
namespace {

using Blocks = std::vector<BlockView>;

Blocks blocks_in(const std::vector<SegmentView>& segments, BlockView::State state) {
  Blocks found;
  for (const SegmentView& segment : segments) {
    std::ranges::copy_if(segment.blocks, std::back_inserter(found),
                         [state](const BlockView& block) { return block.state == state; });
  }
  return found;
}

Blocks without(const Blocks& all, const Blocks& excepted) {
  const auto identity = [](const BlockView& it) { return std::tuple(it.address, it.requested); };
  Blocks rest;
  std::ranges::set_difference(all, excepted, std::back_inserter(rest), {}, identity, identity);
  return rest;
}

}  // namespace

Checkpoint take_checkpoint(Allocator& allocator, Device device, PoolId pool) {
  DeviceCache& cache = allocator.device(device);
  cache.pools.set_option(pool, &PoolOptions::shrinks, false);
  return {device, pool, blocks_in(cache.views.layout(pool), BlockView::State::kLive)};
}

Blocks restore_checkpoint(Allocator& allocator, const Checkpoint& checkpoint) {
  const auto& [device, pool, wanted] = checkpoint;
  const std::vector<SegmentView> segments = allocator.device(device).views.layout(pool);
  Blocks live = blocks_in(segments, BlockView::State::kLive);
  const Blocks surplus = without(live, wanted);

  // Found out now, as a failure half way would leave the caller with blocks that are not its own.
  const bool must_wait = std::ranges::any_of(surplus, &BlockView::recorded) ||
                         !blocks_in(segments, BlockView::State::kPending).empty();
  if (must_wait && allocator.device(device).captures.under_way()) {
    throw Error(Errc::kCapturing,
                "cannot restore a pool whose blocks wait for other streams during a graph capture");
  }

  for (const BlockView& block : surplus) allocator.deallocate(block.address, {}, device);
  for (const BlockView& block : without(wanted, live)) {
    allocator.allocate({.size = block.requested,
                        .device = device,
                        .stream = block.stream,
                        .pool = pool,
                        .address = block.address});
  }
  return live;
}

}  // namespace tally
