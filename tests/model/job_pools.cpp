// The steps that make and drop private pools, and save and restore their state.
#include <gtest/gtest.h>

#include <iterator>

#include "tests/model/job.h"

namespace tally::test {
namespace {

using Extents = std::map<Address, Bytes>;

template <typename Item>
Extents extents_of(const std::vector<Item>& items, Bytes Item::* size) {
  Extents extents;
  for (const Item& it : items) extents[it.address] = it.*size;
  return extents;
}

bool has(const Extents& extents, Address address, Bytes size) {
  return extents.contains(address) && extents.at(address) == size;
}

}  // namespace

void Job::toggle_pool() {
  if (pools_.size() >= 2) {
    if (!capture_) drop_pool();
    return;
  }
  const PoolId pool = pools_.emplace_back(allocator().device(device_of(0)).pools.create());
  allocator()
      .device(device_of(0))
      .pools.set_option(pool, &PoolOptions::outlasts_launches, !announces_all_);
  if (chance(0.5)) return;
  allocator().device(device_of(0)).pools.set_option(pool, &PoolOptions::shrinks, true);
  shrinking_.insert(pool);
}

/// A graph or a checkpoint may now refer to the pool's live blocks, and to its later ones.
void Job::stop_shrinking(PoolId pool) {
  if (shrinking_.erase(pool) == 0) return;
  for (const Block& it : blocks_of(pool)) {
    witness_->keep(static_cast<std::int64_t>(pool), it.address, it.size, true);
    ++coverage_["blocks kept in a pool that could shrink"];
  }
}

void Job::drop_pool() {
  const PoolId pool = pools_.front();
  pools_.erase(pools_.begin());
  shrinking_.erase(pool);
  if (saved_ && saved_->checkpoint.pool == pool) saved_.reset();
  witness_->let_go(static_cast<std::int64_t>(pool));
  allocator().device(device_of(0)).pools.release(pool);
}

std::vector<Job::Block> Job::blocks_of(PoolId pool) const {
  std::vector<Block> found;
  std::ranges::copy_if(blocks_, std::back_inserter(found),
                       [pool](const Block& it) { return it.pool == pool; });
  return found;
}

void Job::save_pool() {
  if (pools_.empty()) return;
  const PoolId pool = pick(pools_);
  stop_shrinking(pool);
  saved_ = {take_checkpoint(allocator(), device_of(0), pool), blocks_of(pool)};
  EXPECT_EQ(extents_of(saved_->checkpoint.blocks, &BlockView::requested),
            extents_of(saved_->blocks, &Block::size));
}

// As in PyTorch, which announces its captures and whose streams owe nothing.
void Job::restore_pool() {
  if (!saved_ || any_paused_) return;
  if (capture_ ? !capture_->announced || capture_->stream.device != 0 : !visit_all_streams())
    return;
  witness_->failing = false;
  const Checkpoint& checkpoint = saved_->checkpoint;
  const Extents before = extents_of(blocks_of(checkpoint.pool), &Block::size);
  const Extents wanted = extents_of(saved_->blocks, &Block::size);

  std::vector<BlockView> was_live;
  if (failure_of([&] { was_live = restore_checkpoint(allocator(), checkpoint); },
                 {Errc::kCapturing})) {
    return;  // and the audit finds that nothing has changed
  }
  EXPECT_EQ(extents_of(was_live, &BlockView::requested), before);
  EXPECT_EQ(extents_of(take_checkpoint(*allocator_, device_of(0), checkpoint.pool).blocks,
                       &BlockView::requested),
            wanted);

  for (std::size_t i = blocks_.size(); i-- > 0;) {
    const Block& it = blocks_[i];
    if (it.pool != checkpoint.pool || has(wanted, it.address, it.size)) continue;
    witness_->block_freed(it.address);
    count_free(it.device, it.size);
    take_block(i);
    ++coverage_["blocks freed by a checkpoint"];
  }
  for (const Block& it : saved_->blocks) {
    if (has(before, it.address, it.size)) continue;
    adopt({.address = it.address,
           .size = it.size,
           .device = it.device,
           .stream = it.stream,
           .pool = it.pool,
           .region = it.region});
    ++coverage_["blocks restored by a checkpoint"];
  }
}

}  // namespace tally::test
