// What a cache needs of its allocator. The functions are called with no lock held.
#pragma once

#include <functional>

#include "allocator/reclaim/release.h"
#include "base/nanos.h"

namespace tally {

struct CacheOwner {
  ReleaseListener on_release;
  std::function<void()> wake_timer;  ///< Asks for a Releases::run_timer_step().
  std::function<void()> on_miss;
  /// Asks the GPU's other users to leave so much free. False if none has given anything.
  std::function<bool(const std::string& uuid, Bytes wanted, Nanos patience)> ask_neighbours;
};

}  // namespace tally
