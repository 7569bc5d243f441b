// An allocator as a replay sees it: tallyalloc, or one of its peers. It is used by one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "allocator/heap/pool.h"
#include "allocator/settings.h"
#include "backends/meter.h"

namespace tally {

class ReplayMachine;

/// What an allocator has counted itself.
struct Counts {
  std::uint64_t releases = 0;
  std::uint64_t pages_moved = 0;
  /// Requests that were served only after the cache was emptied or the device was waited for.
  std::uint64_t flushes = 0;
  bool pages = false;
  /// Reserved bytes are inferred from the addresses handed out, and no limit can be applied.
  bool inferred = false;
};

class ReplayAllocator {
 public:
  struct Block {
    int device = 0;
    Stream stream = Stream::kDefault;
    Address address = 0;
    Bytes size = 0;  ///< As requested, and never 0.
  };

  /// When memory freed on one stream can serve another.
  enum class Sharing : std::uint8_t { kNever, kOnceFinished, kAtOnce };

  ReplayAllocator() = default;
  ReplayAllocator(const ReplayAllocator&) = delete;
  ReplayAllocator& operator=(const ReplayAllocator&) = delete;
  virtual ~ReplayAllocator() = default;

  /// Gives the block's address. Throws Errc::kOutOfMemory if it does not fit.
  virtual Address allocate(const Block& block, PoolId pool) = 0;
  virtual void free(const Block& block) = 0;

  // An allocator that has no such notion ignores these.
  virtual void record_stream(const Block& /*block*/, Stream /*stream*/) {}
  virtual void release(int /*device*/) {}
  virtual PoolId create_pool(int /*device*/) { return PoolId::kNone; }
  virtual void release_pool(int /*device*/, PoolId /*pool*/) {}
  virtual bool may_overflow() const { return false; }
  virtual void bring_back() {}

  /// The size of a live block after rounding, as far as is known.
  virtual Bytes occupied(const Block& block) const { return block.size; }
  virtual Sharing sharing() const { return Sharing::kOnceFinished; }
  /// Adds what the machine's own meter cannot see.
  virtual void amend(Meter& /*meter*/) const {}
  virtual Counts counts() = 0;
  /// Called after the last count, before the blocks that are left are freed.
  virtual void wind_down() {}
};

/// `limit` is the most that it may hold of each device, on top of any limit in its own settings.
using AllocatorFactory =
    std::function<std::unique_ptr<ReplayAllocator>(ReplayMachine& machine, Bytes limit)>;

AllocatorFactory tallyalloc_factory(const Settings& settings);

}  // namespace tally
