// The latest events of one device. Adding one is cheap enough for a cache hit. The ring is off, and
// takes no memory, until an EventReader asks for it.
// Lock: the owning Account's mutex.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <vector>

#include "accounting/memory_event.h"

namespace tally {

/// A clock that is quicker to read than steady_clock, which takes longer than a whole cache hit.
/// Its unit is not known: a reader converts by reading both clocks at two moments.
inline std::uint64_t read_ticks() {
#ifdef __x86_64__
  return __builtin_ia32_rdtsc();
#else
  return static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
#endif
}

class EventRing {
 public:
  struct Entry {
    MemoryEvent event;
    std::uint64_t ticks = 0;
    std::int32_t thread = 0;
    std::uint32_t note = 0;  ///< For the Annotator's use.
  };

  /// Adds what only the calling thread knows to a new entry, under the same rules as an Observer.
  using Annotator = void (*)(Entry& entry) noexcept;

  /// From now on at least the latest `capacity` events are kept. 0 turns the ring off. Those of
  /// blocks under `least_block` bytes may be left out.
  void configure(std::size_t capacity, Annotator annotator, Bytes least_block) noexcept;
  bool wants_block(Bytes size) const { return size >= least_block_; }
  bool on() const { return capacity_ > 0; }

  void add(const MemoryEvent& event) noexcept {
    ++count_;
    if (next_ == end_ && !start_chunk()) [[unlikely]] {
      return;
    }
    Entry& entry = *next_++;
    entry = {event, read_ticks(), this_thread()};
    if (annotator_ != nullptr) annotator_(entry);
  }

  /// How many events have ever been added, including those that are no longer kept.
  std::uint64_t count() const { return count_; }
  /// The latest events, oldest first: `most` of them, or all that are kept.
  std::vector<Entry> latest(std::size_t most) const;

 private:
  // The ring grows a chunk at a time, so a large capacity costs nothing until it is used.
  static constexpr std::size_t kChunkEntries = 256;
  using Chunk = std::array<Entry, kChunkEntries>;

  static std::int32_t this_thread();
  /// False if the host has no memory for even one chunk.
  bool start_chunk() noexcept;

  std::size_t capacity_ = 0;
  Bytes least_block_ = kUnlimited;
  Annotator annotator_ = nullptr;
  std::uint64_t count_ = 0;
  Entry* next_ = nullptr;  // in the last chunk
  Entry* end_ = nullptr;
  std::list<Chunk> chunks_;  // oldest first; all but the last are full
};

}  // namespace tally
