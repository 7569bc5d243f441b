// The handles that a back end gives out and takes.
#pragma once

#include <cstdint>

namespace tally {

using Address = std::uint64_t;
enum class PageHandle : std::uint64_t {};
enum class Event : std::uintptr_t {};

/// The vendor's stream handle. A destroyed stream's handle may come back as another stream's.
enum class Stream : std::uintptr_t { kDefault = 0 };

}  // namespace tally
