// A request that its own free list could not serve.
#pragma once

#include <string>

#include "allocator/heap/free_index.h"

namespace tally {

struct Miss {
  FreeList& free_list;
  Bytes size = 0;
  Bytes alignment = 0;
  /// The request may take memory that other streams freed in this epoch or earlier.
  Epoch shareable = 0;
  /// If so, take no more from the driver than the request needs.
  bool memory_is_short = false;
  /// Why the latest try got no pages, if a segment may still work. See PagesRefused.
  std::string refusal;

  /// Whether free or draining memory may be handed to this request.
  bool may_take(const Range& range) const {
    if (range.region->pool != free_list.pool) return false;
    if (range.free_list != nullptr && range.free_list->stream == free_list.stream) return true;
    return free_list.pool == nullptr && range.epoch <= shareable;
  }
};

}  // namespace tally
