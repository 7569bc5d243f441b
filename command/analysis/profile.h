// What a job asks for, whatever the allocator.
#pragma once

#include <cstdint>
#include <vector>

#include "traces/readers/trace.h"

namespace tally {

/// Calls `visit(played, event, live)` after each event, with the requested bytes then live.
template <typename Visit>
void for_each_moment(const Trace& trace, Visit visit) {
  std::vector<Bytes> sizes(trace.blocks);
  Bytes live = 0;
  std::size_t played = 0;
  for (const TraceEvent& event : trace.events) {
    if (event.op == TraceEvent::Op::kAlloc) live += sizes[event.block] = event.size;
    if (event.op == TraceEvent::Op::kFree) live -= sizes[event.block];
    visit(++played, event, live);
  }
}

/// Live blocks with the same stack; or, of those that have none, with the same size.
struct Holder {
  std::uint32_t stack = 0;
  Bytes bytes = 0;
  std::uint64_t blocks = 0;
  Bytes largest = 0;
};

/// The holders after the first `played` events, largest first.
std::vector<Holder> find_holders(const Trace& trace, std::size_t played);

struct Profile {
  struct Bin {
    std::uint64_t allocations = 0;
    Bytes at_peak = 0;
  };

  explicit Profile(const Trace& trace);

  Bytes peak_live = 0;
  std::size_t peak_played = 0;
  std::vector<Bin> sizes;  ///< Bin i has the sizes over 2^(i-1), up to 2^i.
};

/// The part of a trace that is on one device.
Trace only_device(const Trace& trace, std::uint8_t device);

}  // namespace tally
