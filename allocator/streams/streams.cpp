#include "allocator/streams/streams.h"

namespace tally {

void Streams::review_graphs(Heap& heap) {
  const auto capturing = [this]() TALLY_REQUIRES(device_lock) { return captures.under_way(); };
  // The memory counts as freed now, so that it waits for every replay that has been queued.
  graphs.review(heap, capturing, [this](Range& it) TALLY_REQUIRES(device_lock) {
    using enum RangeState;
    if (it.state != kFree && it.state != kPending && it.state != kSetAside) return;
    it.epoch = it.free_list != nullptr ? table.stamp_free(*it.free_list->stream) : table.epoch();
  });
}

void Streams::forget_idle(Heap& heap) {
  // A range that is set aside goes back to its own free list later.
  const RangeList& set_aside = heap.all(RangeState::kSetAside);
  for (const Range* const range : set_aside) range->free_list->stream->retain();
  const absl::Cleanup release = [&set_aside] {
    for (const Range* const range : set_aside) range->free_list->stream->release();
  };

  StreamState& heir = table.default_stream();
  const Epoch safe = fences.safe(&heir);
  for (StreamState& stream : table) {
    if (&stream == &heir || !stream.unused()) continue;
    stream.for_each_free(0, [&](Range* range) TALLY_REQUIRES(device_lock) {
      if (range->epoch > safe || graphs.keeps(range->span())) return;
      FreeList& free_list = heir.free_lists(range->extent->region)[range->extent->band];
      heap.unlist(range);
      heap.give(range, free_list, range->epoch);
    });
  }
  heap.stocked.drop_empty();

  const auto goes = [&heir](const StreamState& stream) {
    return &stream != &heir && stream.unused() && !stream.any_free_list(&FreeList::stocked);
  };
  for (Range* const range : heap.all(RangeState::kLeaving)) {
    if (range->free_list != nullptr && goes(*range->free_list->stream)) range->free_list = nullptr;
  }
  for (auto next = table.begin(); next != table.end();) {
    if (const auto stream = next++; goes(*stream)) table.forget(stream);
  }
  most_named_ = table.named() + table.named() / 2 + 16;
}

}  // namespace tally
