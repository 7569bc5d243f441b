#include "allocator/heap/heap.h"

#include <gtest/gtest.h>

#include <random>

#include "allocator/heap/live_table.h"

namespace tally {
namespace {

class OneExtent : public testing::Test {
 protected:
  OneExtent() {
    heap.give(heap.add_extent(heap.make_extent({.base = kTiB, .size = 80 * kGiB}), 512), free_list,
              0);
  }

  Range* take(Bytes size) {
    Range* const block = heap.carve(free_list.index.find(size), size, 512);
    block->state = RangeState::kLive;
    return block;
  }

  Account account;
  Journal journal{kHost, account};
  Heap heap{journal};
  FreeList free_list;
};

TEST_F(OneExtent, RandomUseSplitsExactlyAndMergesBackIntoOneRange) {
  std::mt19937 random(1);
  std::vector<Range*> blocks;
  LiveTable table;
  for (int step = 0; step < 20'000; ++step) {
    if (blocks.empty() || random() % 5 < 3) {
      const Bytes size = 512 * (1 + random() % (Bytes{1} << random() % 16));
      blocks.push_back(take(size));
      ASSERT_EQ(blocks.back()->size, size);
      table.make_room();
      table.insert(blocks.back());
    } else {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      ASSERT_EQ(table.entry(blocks.back()->address), blocks.back());
      table.erase(table.entry(blocks.back()->address));
      ASSERT_EQ(table.entry(blocks.back()->address), nullptr);
      heap.give(blocks.back(), free_list, 0);
      blocks.pop_back();
    }
    if (step % 500 == 0) heap.validate();
  }
  for (Range* const block : blocks) heap.give(block, free_list, 0);
  EXPECT_EQ(take(80 * kGiB)->address, kTiB);
}

TEST_F(OneExtent, AMergedRangeHasTheLatestEpochOfItsParts) {
  Range* const first = take(512);
  Range* const second = take(512);
  take(512);
  heap.give(first, free_list, 9);
  EXPECT_EQ(heap.give(second, free_list, 4)->epoch, 9);
}

TEST_F(OneExtent, SearchFindsAFitThatACrowdedBinHidesFromFind) {
  std::vector<Range*> blocks;
  for (int i = 0; i < 20; ++i) {
    blocks.push_back(take(kMiB + (i == 0 ? 1024 : 0)));
    take(512);
  }
  take(free_list.index.find(kGiB)->size);
  for (Range* const block : blocks) heap.give(block, free_list, 0);
  EXPECT_EQ(free_list.index.search(kMiB + 512, 512, [](const Range&) { return false; }),
            blocks.front());
  EXPECT_EQ(free_list.index.search(kMiB + 1536, 512, [](const Range&) { return false; }), nullptr);
}

TEST_F(OneExtent, ValidateNoticesARangeThatWasChangedBehindItsBack) {
  take(1024)->size = 512;
  EXPECT_THROW(heap.validate(), std::logic_error);
}

}  // namespace
}  // namespace tally
