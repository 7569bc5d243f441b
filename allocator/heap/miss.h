// A request that its own free list could not serve.
#pragma once

#include <string>
#include <vector>

#include "allocator/heap/free_index.h"
#include "allocator/heap/graph_memory.h"

namespace tally {

struct Miss {
  FreeList& free_list;
  const GraphMemory& graph_memory;
  Bytes size = 0;
  Bytes alignment = 0;
  bool may_overflow = false;  ///< It is of a kind that can be given host pages.
  Tag tag = nullptr;
  Site site = nullptr;
  /// The request may take memory that other streams freed in this epoch or earlier.
  Epoch shareable = 0;
  /// If so, take no more from the driver than the request needs.
  bool memory_is_short = false;
  /// The cache has been flushed, or cannot be.
  bool no_flush_left = false;
  /// Why the latest try got no pages, if a segment may still work. See PagesRefused.
  std::string refusal;
  bool accumulating = false;  ///< See Accumulation.
  Zone zone = Zone::kSmall;
  /// Whether it may cut up other streams' segments. One that is in use on several streams is less
  /// often idle as a whole, and only then can a flush return it.
  bool shares_segments = false;
  /// The other free lists to look in. They last as long as the mapping lock is held.
  std::vector<FreeList*> others;

  /// Limits a search, unless the request would otherwise fail.
  std::size_t at_most(std::size_t count) const { return memory_is_short ? SIZE_MAX : count; }

  /// Whether free or draining memory may be handed to this request.
  bool may_take(const Range& range) const {
    if (range.extent->pool != free_list.pool) return false;
    if (range.free_list != nullptr && range.free_list->stream == free_list.stream) return true;
    return free_list.pool == nullptr && range.epoch <= shareable && !graph_memory.keeps(range);
  }
};

}  // namespace tally
