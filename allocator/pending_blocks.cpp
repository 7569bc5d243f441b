#include "allocator/pending_blocks.h"

#include <algorithm>
#include <utility>

namespace tally {

void PendingBlocks::add_use(Range& block, Timeline& stream) {
  for (const Use* use = block.uses; use != nullptr; use = use->next) {
    if (use->stream == &stream) return;
  }
  uses_.reserve(1);
  Use* const use = uses_.take();
  *use = {&stream, block.uses};
  block.uses = use;
  ++stream.users;
}

void PendingBlocks::retire(Range* block, Timeline& caller, bool own_may_be_gone) {
  StreamClock& clock = store_.clock;
  Timeline& own = *block->lane->stream;
  const bool pooled = block->lane->pool != nullptr;
  const auto mark = [&](Timeline& stream) {
    if (&stream != &caller) clock.refresh(stream);
    clock.mark(stream);
    if (stream.debt != kNoEpoch && (&stream != &caller || &stream == &own)) {
      stream.debt_is_its_own = true;
    }
  };

  block->epoch = own.last_free = clock.epoch();
  if (&caller != &own) add_use(*block, caller);
  for (const Use* use = block->uses; use != nullptr; use = use->next) mark(*use->stream);
  const bool has_uses = block->uses != nullptr;
  // A caller that frees on another stream has ordered that one after the block's own, which may be
  // gone by now. A per-thread stream can be reached safely all the same.
  const bool needs_marker = !own.fenced && store_.device != kPinnedHost &&
                            (&caller == &own || own.durable || own.kind == StreamKind::kPerThread);
  if (own_may_be_gone || needs_marker) {
    own_may_be_gone ? clock.mark_later(own) : mark(own);
    if (own.debt != kNoEpoch && !pooled) {
      add_use(*block, own);
      ++own.blocks_in_debt;
    }
    if (own.has_to_pass_its_own(*block)) add_use(*block, own);
  }
  // Later frees get markers of their own, so that they do not hold this block up.
  if (has_uses || own.changeable()) clock.tick();

  if (block->uses == nullptr && (pooled || !clock.capture_seen() || !own.in_capture())) {
    finish(block);
  } else {
    store_.journal.began_pending(*block);
    store_.heap.list(block, Range::State::kPending);
  }
}

// The marker that paid the debt keeps other streams away from now on. The blocks get the present
// epoch, because a miss that is under way may have found their old one safe.
void PendingBlocks::return_to_own(Timeline& stream) {
  int left = std::exchange(stream.blocks_in_debt, 0);
  if (stream.anonymous) return;
  for (Range* const block : store_.heap.pending()) {
    if (block->lane->stream != &stream || block->lane->pool != nullptr) continue;
    if (block->uses != nullptr && block->uses->stream == &stream && block->uses->next == nullptr) {
      block->epoch = stream.last_free = store_.clock.epoch();
      end_wait(block);
    }
    if (--left <= 0) return;
  }
}

Epoch PendingBlocks::settle() {
  StreamClock& clock = store_.clock;
  if (store_.heap.pending().empty()) return 0;
  const bool capture = clock.capture_seen();
  Epoch unfenced = 0;
  const Epoch fenced = clock.passed_by_fenced();
  for (Range* const block : store_.heap.pending()) {
    // A pool's layout must not depend on how fast the streams are while its graph is captured.
    if (capture && (block->lane->pool != nullptr || block->lane->stream->in_capture())) continue;
    bool passed = !block->captured || block->lane->pool->references == 0;
    for (const Use* use = block->uses; use != nullptr; use = use->next) {
      const Timeline& stream = *use->stream;
      if (clock.passed(stream, block->epoch)) continue;
      passed = false;
      if (stream.durable && stream.marked < block->epoch)
        unfenced = std::max(unfenced, block->epoch);
    }
    // The job may have ordered the block's stream after a fenced one, but not its successor.
    const Timeline& own = *block->lane->stream;
    if (own.anonymous && block->epoch < own.durable_since && block->epoch > fenced) {
      passed = false;
      unfenced = std::max(unfenced, block->epoch);
    }
    if (passed) end_wait(block);
  }
  return unfenced;
}

void PendingBlocks::end_wait(Range* block) {
  store_.heap.unlist(block);
  store_.journal.ended_pending(*block);
  finish(block);
}

void PendingBlocks::finish(Range* block) {
  while (Use* const use = block->uses) {
    block->uses = use->next;
    --use->stream->users;
    uses_.give(use);
  }
  --block->lane->stream->users;
  block->captured = false;
  store_.journal.note(Journal::Kind::kReusable, *block);
  store_.heap.give(block, *block->lane, block->epoch);
}

}  // namespace tally
