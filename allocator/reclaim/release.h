// What those who listen for releases are told.
#pragma once

#include <cstdint>
#include <functional>

#include "base/bytes.h"
#include "base/device.h"

namespace tally {

struct Release {
  Device device;
  Bytes returned = 0;  ///< So far. Memory whose work is unfinished follows at later calls.
  Bytes reserved = 0;  ///< What is still held.
};

/// Called on the thread that ran the release, with no lock held. It may use the allocator.
using ReleaseListener = std::function<void(const Release&)>;
enum class ListenerId : std::uint64_t {};

}  // namespace tally
