// A request that its own free list could not serve, and one attempt to find memory for it.
#pragma once

#include <vector>

#include "allocator/heap/free_index.h"
#include "allocator/heap/graph_memory.h"

namespace tally {

struct Miss {
  FreeList& free_list;
  const GraphMemory& graph_memory;
  Bytes size = 0;
  Bytes alignment = 0;
  /// The device uses segments now. Ordinary memory that is left from a time of pages is no use.
  bool segments_only = false;
  Bytes uncut = kUnlimited;   ///< An idle segment of this size or more is left whole.
  bool may_overflow = false;  ///< It is of a kind that can be given host pages.
  Tag tag = nullptr;
  Site site = nullptr;
  Zone zone = Zone::kSmall;
  bool half_empty = false;  ///< More than half of what the cache may hold is still to be taken.

  /// A fit in its own free list, if there is any among the first `most` ranges of each size.
  Range* find_own(std::size_t most = SIZE_MAX) const {
    return free_list.pool != nullptr ? free_list.index.best_fit(size, alignment)
                                     : find_in(free_list, most);
  }
  Range* find_in(const FreeList& list, std::size_t most = SIZE_MAX) const {
    return list.index.search(size, alignment, [this](const Range& it) { return shuns(it); }, most);
  }
  bool shuns(const Range& it) const {
    return shuns(*it.extent) || (it.size >= uncut && it.is_whole_extent() && !it.extent->paged);
  }
  bool shuns(const Extent& it) const { return segments_only && it.paged && it.pool == nullptr; }
};

/// How far an attempt goes. Each does all that the one before it does.
enum class Effort : std::uint8_t {
  kQuick,     ///< Its searches are bounded, and it may take spare memory from the driver.
  kThorough,  ///< It searches everywhere, and takes no more pages than it needs.
  kSmallest,  ///< It takes the smallest segment that will do, as no flush will make more room.
  kAnything,  ///< It cuts up other streams' segments, however full the device is.
};

struct Search : Miss {
  Effort effort = Effort::kQuick;
  /// The request may take memory that other streams freed in this epoch or earlier.
  Epoch shareable = 0;
  /// The other free lists to look in. They last as long as the mapping lock is held.
  std::vector<FreeList*> others;

  bool memory_is_short() const { return effort > Effort::kQuick; }
  std::size_t at_most(std::size_t count) const { return memory_is_short() ? SIZE_MAX : count; }

  /// Whether free or leaving memory may be handed to this request.
  bool may_take(const Range& range) const {
    if (range.extent->pool != free_list.pool || shuns(range)) return false;
    if (range.free_list != nullptr && range.free_list->stream == free_list.stream) return true;
    return free_list.pool == nullptr && range.epoch <= shareable &&
           !graph_memory.keeps(range.span());
  }
};

}  // namespace tally
