// What a PyTorch snapshot tells beyond the requests: where its allocator put each block, what it
// held from the device, and who asked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/readers/holdings.h"

namespace tally {

struct Stacks {
  struct Stack {
    std::vector<std::uint32_t> frames;  ///< Innermost first.
    std::string site;  ///< The frame that best names the caller, with its path cut short.
  };

  std::vector<std::string> frames;
  std::vector<Stack> stacks{1};  ///< The first is empty, and stands for none.
};

struct Recording {
  struct Block {
    Address address = 0;
    Bytes size = 0;  ///< After rounding.
    std::uint32_t stack = 0;
  };

  struct Change {
    std::size_t before = 0;  ///< The event that came next.
    Holding holding;
    bool added = true;
  };

  std::vector<Block> blocks;  ///< By TraceEvent::block.
  std::vector<Change> changes;
  Stacks stacks;
  /// The events before this one allocate what was live when the recording began.
  std::size_t start = 0;
};

}  // namespace tally
