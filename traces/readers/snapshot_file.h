// The contents of a PyTorch memory snapshot, taken out of its pickle and checked field by field.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "traces/readers/input.h"
#include "traces/readers/recording.h"
#include "traces/readers/stacks.h"

namespace tally {

struct SnapshotFile {
  struct Block : Recording::Block {
    std::uint32_t stack = 0;
    Bytes requested = 0;
    std::uint64_t stream = 0;
    bool pending = false;  ///< Freed, and waiting for another stream.
  };

  /// Pools are numbered from 1, and streams are still handles.
  struct Segment {
    Address address = 0;
    Bytes size = 0;
    Bytes page = 0;
    std::uint64_t stream = 0;
    std::uint32_t pool = 0;
  };

  struct Entry {
    enum class Action : std::uint8_t {
      kAlloc,
      kFreeRequested,
      kFreeCompleted,
      kSegmentAlloc,
      kSegmentFree,
      kSegmentMap,
      kSegmentUnmap,
      kOutOfMemory,
      kOther,
    };

    std::uint64_t time = 0;
    Address address = 0;  ///< For kOutOfMemory, the device's free bytes.
    Bytes size = 0;
    std::uint64_t stream = 0;
    std::uint32_t stack = 0;
    Action action = Action::kOther;
  };

  /// The segments and blocks are those at the end of the entries.
  struct Gpu {
    std::vector<Segment> segments;
    std::map<Address, Block> live;
    std::vector<Entry> entries;
  };

  explicit SnapshotFile(Input& input);

  std::map<std::uint64_t, Gpu> gpus;  ///< By index. Only those with segments or entries.
  Stacks stacks;
  bool timed = true;
  bool under_tallyalloc = false;
};

/// PyTorch's page for large blocks, if a run of `size` bytes can be made of those, or its small
/// one.
constexpr Bytes expandable_page(Bytes size) {
  return size % (20 * kMiB) == 0 ? 20 * kMiB : 2 * kMiB;
}

}  // namespace tally
