// A private pool: memory that only its own requests use. Its pages never move, and unless it
// `shrinks`, its memory stays until it is released. Lock: the device lock.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "accounting/memory_event.h"
#include "allocator/heap/free_index.h"
#include "allocator/heap/pool_options.h"

namespace tally {

struct Pool {
  PoolId id = PoolId::kNone;
  PoolName name;
  bool released = false;  ///< It lives on only in its blocks and its memory.
  int extents = 0;        ///< Those in the heap, and one for each Pools::hold().
  Bytes reserved = 0;
  PoolOptions options;
  /// A capture has met the pool in use, so a graph may touch any of its memory.
  bool seen_by_graph = false;
  std::int64_t live_blocks = 0;
  std::uint64_t captures_at_last_call = 0;
  /// For a pool that nobody has asked for: it serves the capture of this graph, which a library has
  /// begun on that stream.
  std::optional<Graph> graph;
  const StreamState* graph_stream = nullptr;
  std::shared_ptr<SegmentSource> source;
  /// A graph may replay on any stream, so no event can show that its memory is idle. Memory
  /// therefore never passes from one stream to another inside a pool.
  std::map<std::pair<StreamState*, Region>, FreeLists> free_lists;

  /// Visits at least the free ranges of `least` bytes or more.
  template <typename Visit>
  void for_each_free(Bytes least, Visit visit) const {
    for (const auto& [key, lists] : free_lists) {
      for (const FreeList& free_list : lists) free_list.index.for_each(least, visit);
    }
  }

  /// Comes before each allocation and free. `captures` counts the device's captures so far.
  void note_call(std::uint64_t captures, bool capturing) {
    seen_by_graph |= capturing || (live_blocks > 0 && captures != captures_at_last_call);
    captures_at_last_call = captures;
  }
  /// Whether nothing that was asked of it calls for segments.
  bool allows_pages() const { return source == nullptr && !options.unsplit && !options.segments; }
  /// Whether no graph can touch its idle memory.
  bool is_plain() const { return options.shrinks && !seen_by_graph; }
  /// Whether a graph may still be running in the memory that it gives back.
  bool may_be_replaying() const { return !is_plain() && !options.outlasts_launches; }
};

inline PoolName name_of(const Pool* pool) {
  return pool != nullptr ? pool->name : PoolName{};
}

}  // namespace tally
