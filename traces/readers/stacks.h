// Who asked for a trace's blocks: the stacks of a snapshot, or the tags and lines of our own
// traces.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tally {

struct Stacks {
  struct Stack {
    std::vector<std::uint32_t> frames;  ///< Innermost first.
    std::string site;  ///< The frame that best names the caller, with its path cut short.
    // In our own traces only. Unlike the others, these may hold any bytes.
    std::string tag;
    std::string line;
  };

  std::vector<std::string> frames;
  std::vector<Stack> stacks{1};  ///< The first is empty, and stands for none.
};

}  // namespace tally
