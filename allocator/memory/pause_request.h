// What a pause or a resume asks for, and what a pause answers.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "accounting/tag.h"
#include "backends/types.h"

namespace tally {

/// The memory that a call applies to.
struct PauseTarget {
  /// Something of the program's that has blocks, such as a model.
  struct Object {
    std::string name;
    std::vector<Address> blocks;  ///< Where they start. Other addresses are ignored.
  };

  PauseTarget() = default;
  /// Null is all memory.
  PauseTarget(Region region) : all(region == nullptr), regions(all ? 0 : 1, region) {}

  /// Whether all the memory of this region is meant. Null is the memory outside the regions.
  bool covers(Region region) const { return all || std::ranges::count(regions, region) > 0; }

  bool only_regions() const { return !all && objects.empty(); }

  bool all = false;
  std::vector<Region> regions;
  std::vector<Object> objects;
};

/// Which contents wait in host memory. Those of small blocks always do.
struct Keeping {
  Keeping(bool everything) : all(everything) {}

  bool all;
  std::vector<Address> blocks;  ///< These are kept in any case.
  /// If it is set: outside the regions, only these may be dropped.
  std::optional<std::vector<Address>> droppable;
};

struct Paused {
  Bytes moved = 0;      ///< In live blocks.
  std::string warning;  ///< Says why it took less than the caller would expect, if so.
};

}  // namespace tally
