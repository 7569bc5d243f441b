// The allocators of a comparison, from the names that a user gives.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "command/replay/replay_allocator.h"

namespace tally {

struct AllocatorSpec {
  std::string name;  ///< With its settings, as it was given.
  AllocatorFactory factory;
  std::string backend = "sim";
  Bytes limit = kUnlimited;
  bool model = false;  ///< Our imitation of an allocator, and not its own code.
  bool plugin = false;
  /// It was not asked for, and may drop out if it cannot run. Only the last spec can be that.
  bool optional = false;
  bool monotonic = false;  ///< What fits under one limit fits under every higher one.
};

/// What specs have in common.
struct SpecDefaults {
  Settings settings{.durable_streams = true};  ///< tallyalloc's, below those in a name.
  /// "sim" or "cuda" for all. If empty, a GPU is used only by those that gain from one.
  std::string backend;
};

/// Each list is "NAME[:SETTINGS],NAME...". Throws Error for a name that is unknown or cannot run.
std::vector<AllocatorSpec> parse_specs(std::span<const std::string> lists,
                                       const SpecDefaults& defaults);

/// Every built-in allocator that can run here. `absent` gets a sentence for each that cannot.
std::vector<AllocatorSpec> default_specs(const SpecDefaults& defaults,
                                         std::vector<std::string>& absent);

}  // namespace tally
