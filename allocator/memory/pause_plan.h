// Decides which ranges a pause or a resume takes, and which pages go or come. Changes nothing.
//
// A region has its pages to itself, so all of them go. The blocks of an object may share their
// first and last page with others. Such a page stays, and goes with the last block in it that is
// paused. A paused block's copy is always whole, so its other pages can go later.
//
// Locks: the device lock and the mapping lock.
#pragma once

#include <map>
#include <vector>

#include "allocator/heap/graph_memory.h"
#include "allocator/heap/heap.h"
#include "allocator/memory/page_table.h"
#include "allocator/memory/pause_request.h"

namespace tally {

/// One slice is copied while the next is being mapped, or the last is being unmapped.
inline constexpr Bytes kPauseSlice = 256 * kMiB;

/// Ranges that lie side by side.
struct PausedRun : Span {
  Extent* extent = nullptr;
};
using PausedRuns = std::vector<PausedRun>;

/// The name of the object that each block belongs to.
using ObjectBlocks = std::map<Address, std::string>;

struct PausePlan {
  /// Whole pages.
  struct Slice : Span {
    bool goes = false;
  };

  PausedRuns runs;
  std::vector<Slice> slices;  ///< The pages under the runs.
  std::vector<Span> kept;     ///< What is copied to the host, in order of address.
  ObjectBlocks objects;
};

struct ResumePlan {
  PausedRuns runs;
  std::vector<Span> pages;  ///< To be created, in order of address.
  Bytes missing = 0;        ///< Their sum.
};

inline bool is_paused(const Range& range) {
  return range.place == Place::kPaused ||
         (range.state == RangeState::kSetAside && !range.extent->on_host);
}

/// Appends a run, or makes the last one longer.
void extend(PausedRuns& runs, const PausedRun& run);
/// A graph also touches the idle memory of its pool.
bool is_graph_pool(const Extent& extent);
/// The live blocks that the target's objects have in this heap.
ObjectBlocks blocks_of_objects(Heap& heap, const PauseTarget& target);

PausePlan plan_pause(Heap& heap, const PageTable& table, const GraphMemory& graph_memory,
                     const PauseTarget& target, const Keeping& keeping);

/// `earlier` has the blocks that were paused as part of an object.
ResumePlan plan_resume(Heap& heap, const PageTable& table, const GraphMemory& graph_memory,
                       const PauseTarget& target, const ObjectBlocks& earlier, Bytes granule);

}  // namespace tally
