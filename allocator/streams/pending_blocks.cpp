#include "allocator/streams/pending_blocks.h"

#include <algorithm>
#include <utility>

#include "allocator/streams/block_event.h"
#include "base/attempt.h"

namespace tally {

void PendingBlocks::add_use(Range& block, StreamState& stream) {
  for (const Use* use = block.uses; use != nullptr; use = use->next) {
    if (use->stream == &stream) return;
  }
  uses_.reserve(1);
  Use* const use = uses_.take();
  *use = {&stream, block.uses};
  block.uses = use;
  stream.retain();
}

void PendingBlocks::record_use(Range& block, StreamState& stream) {
  const FreeList& own = *block.free_list;
  if (&stream != own.stream) add_use(block, stream);
  block.captured |=
      own.stream->host_ && own.pool != nullptr && (stream.capturing_ || own.pool->graph);
}

void PendingBlocks::record_event_on(StreamState& stream, const StreamState& caller,
                                    const StreamState& own) {
  if (&stream != &caller) streams_.refresh(stream);
  streams_.events.record_free(stream, streams_.epoch(), &stream == &caller);
  if (stream.owes_event() && (&stream != &caller || &stream == &own)) {
    stream.owes_for_own_block_ = true;
  }
}

void PendingBlocks::free(Range* block, Freer freer) {
  StreamState& caller = *freer.stream;
  const bool own_may_be_destroyed = freer.own_may_be_destroyed;
  StreamState& own = *block->free_list->stream;
  const bool pooled = block->free_list->pool != nullptr;
  block->epoch = streams_.stamp_free(own);
  if (&caller != &own) add_use(*block, caller);
  for (const Use* use = block->uses; use != nullptr; use = use->next) {
    record_event_on(*use->stream, caller, own);
  }
  const bool has_uses = block->uses != nullptr;

  // A caller that frees on another stream has made that one wait for the block's own, which may be
  // destroyed by now. So the own stream gets an event only if it is known to exist. A per-thread
  // stream can always be reached, through the default stream.
  const bool needs_event = !own.fenced_ && !own.host_ &&
                           (&caller == &own || own.durable_ || own.kind_ == StreamKind::kPerThread);
  if (own_may_be_destroyed || needs_event) {
    own_may_be_destroyed ? StreamEvents::owe(own, block->epoch) : record_event_on(own, caller, own);
    if (own.owes_event() && !pooled) {
      add_use(*block, own);
      ++own.blocks_awaiting_owed_;
    }
    if (own.must_wait_for_own(*block)) add_use(*block, own);
  }
  // Later frees get events of their own, so that they do not hold this block up.
  if (has_uses || own.may_be_replaced()) streams_.close_epoch();

  if (block->uses == nullptr && (pooled || !captures_.under_way() || !own.in_capture())) {
    make_free(block);
  } else {
    heap_.journal.begin_pending(counts_of(*block));
    heap_.list(block, RangeState::kPending);
    if (reuse_in_graphs && pooled && &caller == &own && !own_may_be_destroyed &&
        own.captured_itself() && block->capture == own.capture_number()) {
      attempt([&] { graph_order_.note_free(*block); });
    }
  }
}

bool PendingBlocks::return_in_graph(StreamState& stream) {
  std::vector<Range*> blocks;
  attempt([&] { blocks = graph_order_.passed_by(stream); });
  for (Range* const block : blocks) end_wait(block);
  return !blocks.empty();
}

// From now on the new event keeps other streams away from these blocks. They get the current epoch,
// because a miss that is under way may already have found their old one safe.
bool PendingBlocks::return_to_own(StreamState& stream) {
  if (reuse_in_graphs && stream.captured_itself()) return return_in_graph(stream);
  if (stream.blocks_awaiting_owed_ == 0 || stream.owes_event()) return false;
  int left = std::exchange(stream.blocks_awaiting_owed_, 0);
  if (stream.anonymous_) return false;
  for (Range* const block : heap_.all(RangeState::kPending)) {
    if (block->free_list->stream != &stream || block->free_list->pool != nullptr) continue;
    if (block->uses != nullptr && block->uses->stream == &stream && block->uses->next == nullptr) {
      block->epoch = streams_.stamp_free(stream);
      end_wait(block);
    }
    if (--left <= 0) break;
  }
  return true;
}

Epoch PendingBlocks::free_finished() {
  if (heap_.all(RangeState::kPending).empty()) return 0;
  const bool capture = captures_.under_way();
  const Epoch passed_by_fenced = fences_.passed_by_fenced();
  Epoch to_fence = 0;
  for (Range* const block : heap_.all(RangeState::kPending)) {
    const StreamState& own = *block->free_list->stream;
    const Pool* const pool = block->free_list->pool;
    const Epoch epoch = block->epoch;
    // A pool's layout must not depend on how fast the streams are while its graph is captured.
    if (capture && (pool != nullptr || own.in_capture())) continue;
    bool finished = !block->captured || pool == nullptr || pool->released;
    for (const Use* use = block->uses; use != nullptr; use = use->next) {
      const StreamState& stream = *use->stream;
      if (epoch < stream.owed_from_ && epoch <= stream.reached()) continue;
      finished = false;
      if (stream.durable_ && stream.recorded_up_to_ < epoch) to_fence = std::max(to_fence, epoch);
    }
    // The job may have made the block's stream wait for a fenced one. A later stream with the same
    // handle would not wait, so the fenced streams have to pass the free too.
    if (own.anonymous_ && epoch < own.durable_since_ && epoch > passed_by_fenced) {
      finished = false;
      to_fence = std::max(to_fence, epoch);
    }
    if (finished) end_wait(block);
  }
  return to_fence;
}

void PendingBlocks::end_wait(Range* block) {
  graph_order_.forget(block);
  heap_.unlist(block);
  heap_.journal.end_pending(counts_of(*block));
  make_free(block);
}

void PendingBlocks::make_free(Range* block) {
  while (Use* const use = block->uses) {
    block->uses = use->next;
    use->stream->release();
    uses_.give(use);
  }
  block->free_list->stream->release();
  block->captured = false;
  if (heap_.journal.has_observers())
    heap_.journal.publish(block_event(Journal::Kind::kReusable, *block));
  if (block->place == Place::kDevice) {
    heap_.give(block, *block->free_list, block->epoch);
  } else {
    heap_.journal.count_relocation(block->place, Place::kDevice, block->size);
    heap_.set_aside(block);
  }
}

}  // namespace tally
