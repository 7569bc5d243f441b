#include "allocator/streams/idle_streams.h"

#include <iterator>

namespace tally {

void IdleStreams::forget() {
  const Epoch safe = fences_.safe(&streams_.default_stream());
  for (auto next = std::next(streams_.begin()); next != streams_.end();) {
    const auto stream = next++;
    if (!stream->unused() || !hand_over_free_ranges(*stream, safe)) continue;
    for (Range* const range : heap_.draining()) {
      if (range->free_list != nullptr && range->free_list->stream == &*stream) {
        range->free_list = nullptr;
      }
    }
    streams_.forget(stream);
  }
  most_streams_ = streams_.size() + streams_.size() / 2 + 16;
}

bool IdleStreams::hand_over_free_ranges(StreamState& stream, Epoch safe) {
  FreeLists& heirs = streams_.default_stream().free_lists();
  bool emptied = true;
  for (FreeList& free_list : stream.free_lists()) {
    free_list.index.for_each(0, [&](Range* range) {
      emptied &= range->epoch <= safe;
      if (range->epoch > safe) return;
      heap_.unlist(range);
      heap_.give(range, heirs[free_list.band], range->epoch);
    });
  }
  return emptied;
}

}  // namespace tally
