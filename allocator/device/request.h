// What an allocation asks for.
#pragma once

#include <functional>

#include "accounting/memory_event.h"
#include "allocator/heap/pool_options.h"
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

}  // namespace tally
