#include "allocator/streams/idle_streams.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <iterator>

namespace tally {

void IdleStreams::forget() {
  // A range that is set aside goes back to its own free list later.
  for (const Range* const range : heap_.set_aside()) range->free_list->stream->retain();
  const absl::Cleanup release = [this] {
    for (const Range* const range : heap_.set_aside()) range->free_list->stream->release();
  };
  const Epoch safe = fences_.safe(&streams_.default_stream());
  for (StreamState& stream : streams_) {
    if (&stream != &streams_.default_stream() && stream.unused())
      hand_over_free_ranges(stream, safe);
  }
  heap_.stocked_lists().drop_empty();
  const auto goes = [](const StreamState& stream) {
    return stream.unused() && !stream.any_free_list(&FreeList::stocked);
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
  const std::size_t named = streams_.size() - streams_.bystanders();
  most_streams_ = named + named / 2 + 16;
}

void IdleStreams::hand_over_free_ranges(StreamState& stream, Epoch safe) {
  stream.any_free_list([&](const FreeList& free_list) {
    FreeList& heir = streams_.default_stream().free_lists(free_list.region)[free_list.band];
    free_list.index.for_each(0, [&](Range* range) {
      if (range->epoch > safe || graph_memory_.keeps(*range)) return;
      heap_.unlist(range);
      heap_.give(range, heir, range->epoch);
    });
    return false;
  });
}

}  // namespace tally
