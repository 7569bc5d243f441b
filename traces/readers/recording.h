// What a PyTorch snapshot tells beyond the requests: where its allocator put each block, and what
// it held from the device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "traces/readers/holdings.h"

namespace tally {

struct Recording {
  struct Block {
    Address address = 0;
    Bytes size = 0;  ///< After rounding.
  };

  struct Change {
    std::size_t before = 0;  ///< The event that came next.
    Holding holding;
    bool added = true;
  };

  std::vector<Block> blocks;  ///< By TraceEvent::block.
  std::vector<Change> changes;

  bool has_pages() const {
    return std::ranges::any_of(changes, [](const Change& it) { return it.holding.page != 0; });
  }
};

}  // namespace tally
