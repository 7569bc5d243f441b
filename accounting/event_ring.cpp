#include "accounting/event_ring.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "base/attempt.h"

namespace tally {
namespace {

// Asking the kernel each time would cost more than a cache hit. A forked child has a new id.
thread_local pid_t thread_id = 0;
[[maybe_unused]] const int forget_in_child =
    pthread_atfork(nullptr, nullptr, [] { thread_id = 0; });

}  // namespace

void EventRing::configure(std::size_t capacity, Annotator annotator, Bytes least_block) noexcept {
  least_block_ = capacity > 0 ? least_block : kUnlimited;
  capacity_ = capacity;
  annotator_ = annotator;
  if (capacity == 0) {
    chunks_.clear();
    next_ = end_ = nullptr;
  }
  while (chunks_.size() > capacity / kChunkEntries + 2) chunks_.pop_front();
}

std::int32_t EventRing::this_thread() {
  if (thread_id == 0) thread_id = gettid();
  return thread_id;
}

bool EventRing::start_chunk() noexcept {
  const bool enough = !chunks_.empty() && (chunks_.size() - 1) * kChunkEntries >= capacity_;
  if (enough || !attempt([this] { chunks_.emplace_back(); })) {
    if (chunks_.empty()) return false;
    chunks_.splice(chunks_.end(), chunks_, chunks_.begin());
  }
  next_ = chunks_.back().data();
  end_ = next_ + kChunkEntries;
  return true;
}

std::vector<EventRing::Entry> EventRing::latest(std::size_t most) const {
  const std::size_t kept = chunks_.size() * kChunkEntries - static_cast<std::size_t>(end_ - next_);
  const std::size_t wanted = std::min(most, kept);
  std::size_t to_skip = kept - wanted;
  std::vector<Entry> entries;
  entries.reserve(wanted);
  for (const Chunk& chunk : chunks_) {
    const std::size_t skipped = std::min(to_skip, kChunkEntries);
    const std::size_t taken = std::min(kChunkEntries - skipped, wanted - entries.size());
    to_skip -= skipped;
    entries.insert(entries.end(), chunk.data() + skipped, chunk.data() + skipped + taken);
  }
  return entries;
}

}  // namespace tally
