// A block as the Journal takes it.
#pragma once

#include "accounting/journal.h"
#include "allocator/heap/pool.h"
#include "allocator/streams/stream_state.h"

namespace tally {

inline Journal::Block counts_of(const Range& block) {
  return {block.free_list->band, block.size, block.requested, block.place == Place::kDevice};
}

/// An event of this block, on its own stream.
inline MemoryEvent block_event(MemoryEvent::Kind kind, const Range& block) {
  return {.kind = kind,
          .paused = block.place == Place::kPaused,
          .address = block.address,
          .size = block.size,
          .requested = block.requested,
          .stream = static_cast<std::uintptr_t>(block.free_list->stream->handle()),
          .pool = name_of(block.free_list->pool),
          .tag = block.tag,
          .site = block.site};
}

}  // namespace tally
