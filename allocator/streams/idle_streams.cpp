#include "allocator/streams/idle_streams.h"

#include <algorithm>
#include <iterator>

namespace tally {

void IdleStreams::forget() {
  const Epoch safe = fences_.safe(&streams_.default_stream());
  for (StreamState& stream : streams_) {
    if (&stream != &streams_.default_stream() && stream.unused())
      hand_over_free_ranges(stream, safe);
  }
  heap_.stocked_lists().drop_empty();
  const auto goes = [](const StreamState& stream) {
    return stream.unused() && std::ranges::none_of(stream.free_lists(), &FreeList::stocked);
  };
  for (Range* const range : heap_.draining()) {
    const StreamState* const stream =
        range->free_list != nullptr ? range->free_list->stream : nullptr;
    if (stream != nullptr && stream != &streams_.default_stream() && goes(*stream)) {
      range->free_list = nullptr;
    }
  }
  for (auto next = std::next(streams_.begin()); next != streams_.end();) {
    if (const auto stream = next++; goes(*stream)) streams_.forget(stream);
  }
  most_streams_ = streams_.size() + streams_.size() / 2 + 16;
}

void IdleStreams::hand_over_free_ranges(StreamState& stream, Epoch safe) {
  FreeLists& heirs = streams_.default_stream().free_lists();
  for (FreeList& free_list : stream.free_lists()) {
    free_list.index.for_each(0, [&](Range* range) {
      if (range->epoch > safe) return;
      heap_.unlist(range);
      heap_.give(range, heirs[free_list.band], range->epoch);
    });
  }
}

}  // namespace tally
