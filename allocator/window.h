// Finds where a request that missed should go: the span of addresses, made of holes and of free
// ranges that it may take, that needs the least memory mapped into it. Changes nothing.
// Lock: the device's.
#pragma once

#include <optional>
#include <vector>

#include "allocator/store.h"

namespace tally {

struct Window {
  Address start = 0;
  Bytes missing = 0;           ///< How much of the request lies in holes.
  std::vector<Range*> ranges;  ///< Those that it overlaps, in address order.
};

std::optional<Window> find_window(Store& store, const Miss& miss);

/// The window that starts at `start`, if the request may have all of it.
std::optional<Window> window_at(Store& store, const Miss& miss, Address start);

}  // namespace tally
