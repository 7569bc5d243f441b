// What an allocation asks for.
#pragma once

#include <cstdint>
#include <functional>

#include "accounting/tag.h"
#include "backends/backend.h"

namespace tally {

enum class PoolId : std::uint64_t { kNone = 0 };

/// In place of a stream. For a pinned block: only the streams that are recorded on it use it. For a
/// free: the block's own stream may have been destroyed, so its handle must not be used.
inline constexpr Stream kNoStream{UINTPTR_MAX - 1};

/// Whether the caller promises that a stream is never destroyed, as `streams=durable` does for all.
enum class Lifetime : std::uint8_t { kUnknown, kDurable };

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

  /// Whether any free range of its stream will do, if it is large enough.
  bool is_plain() const {
    return pool == PoolId::kNone && address == 0 && alignment <= 64 &&
           (alignment & (alignment - 1)) == 0 && size - 1 < kTiB;
  }
};

/// A user's allocator behind a pool. It is called, and destroyed, with no lock held.
class SegmentSource {
 public:
  SegmentSource() = default;
  SegmentSource(const SegmentSource&) = delete;
  SegmentSource& operator=(const SegmentSource&) = delete;
  virtual ~SegmentSource() = default;

  /// 0 means out of memory.
  virtual Address allocate(Bytes size) = 0;
  virtual void free(Address base, Bytes size) = 0;
};

/// Says whether a request on a stream goes to a pool. Called on the allocating thread.
using StreamFilter = std::function<bool(Stream)>;

enum class PoolOption : std::uint8_t {
  kLends,    ///< Ordinary requests that are short of memory may take its free blocks.
  kUnsplit,  ///< Each block gets a segment to itself.
};

}  // namespace tally
