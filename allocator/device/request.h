// What an allocation asks for.
#pragma once

#include <cstdint>
#include <functional>

#include "accounting/memory_event.h"
#include "allocator/memory/segment_source.h"
#include "allocator/streams/lifetime.h"
#include "backends/backend.h"

namespace tally {

struct Request {
  Bytes size = 0;
  Device device;
  Stream stream = Stream::kDefault;
  Bytes alignment = 0;  ///< A power of two. At least 512 is given on a GPU, and 64 on the CPU.
  PoolId pool = PoolId::kNone;
  Lifetime lifetime = Lifetime::kUnknown;  ///< Of `stream`, which must then be `device`'s own.
  Address address = 0;                     ///< If not 0, where the block has to start.
  Tag tag = nullptr;
  /// Called with no lock held when the cache has no fit, so that the caller can free something.
  void (*on_miss)() = nullptr;
  Region region = nullptr;  ///< Pinned memory ignores it, and so does a pool of segments.
  Site site = nullptr;

  /// Whether any free range of its stream will do, if it is large enough.
  bool is_plain() const {
    return pool == PoolId::kNone && address == 0 && region == nullptr && alignment <= 64 &&
           (alignment & (alignment - 1)) == 0 && size - 1 < kTiB;
  }
};

/// Says whether a request on a stream goes to a pool. Called on the allocating thread.
using StreamFilter = std::function<bool(Stream)>;

enum class PoolOption : std::uint8_t {
  kLends,     ///< Ordinary requests that are short of memory may take its free blocks.
  kUnsplit,   ///< Each block gets a segment to itself.
  kShrinks,   ///< Until a graph uses it, an explicit release or a flush returns its idle memory.
  kSegments,  ///< It gets segments, even where ordinary memory is pages.
  kOutlastsLaunches,  ///< Its last reference goes only after the launches of its graphs have ended.
};

}  // namespace tally
