// What a caller can say about a stream besides its handle.
#pragma once

#include <cstdint>

#include "backends/backend.h"

namespace tally {

/// Whether the caller promises that a stream is never destroyed, as `streams=durable` does for all.
enum class Lifetime : std::uint8_t { kUnknown, kDurable };

/// In place of a stream. For a pinned block: only the streams that are recorded on it use it. For a
/// free: the block's own stream may have been destroyed, so its handle must not be used.
inline constexpr Stream kNoStream{UINTPTR_MAX - 1};

/// In place of a stream, for a free: the one that the block was allocated on.
inline constexpr Stream kOwnStream{UINTPTR_MAX};
static_assert(kOwnStream > kNoStream, "one comparison tells these two from real handles");

}  // namespace tally
