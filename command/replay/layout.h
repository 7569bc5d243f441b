// What each byte that an allocator holds is doing at one moment of a trace.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "command/replay/replay_allocator.h"
#include "traces/readers/trace.h"

namespace tally {

struct Layout {
  enum Use : std::uint8_t {
    kLive,
    kRounding,    ///< The ends of live blocks that were not asked for.
    kPartlyUsed,  ///< Free, in a page or segment that a live block keeps from being given back.
    kIdle,        ///< Whole pages or segments with nothing live in them.
    /// Free, but closed to the latest request's stream: another stream or pool owns it, or still
    /// has work queued on it.
    kStuck,
    kUses,
  };

  /// A live block with its rounding, or a run of free bytes of one use.
  struct Span {
    Address address = 0;  ///< 0 if unknown.
    Bytes size = 0;
    Bytes requested = 0;
    std::uint32_t block = 0;
    std::uint32_t stream = 0;
    std::uint8_t device = 0;
    Use use = kLive;
    bool first = false;  ///< It starts a segment, or a run of pages.
  };

  std::array<Bytes, kUses> bytes{};  ///< They add up to the reserved bytes.
  std::vector<Span> spans;           ///< By device and address.
};

/// An allocator's state after the first `played` events of a trace.
struct Scene {
  const Trace& trace;
  std::size_t played = 0;
  const Holdings& holdings;
  Bytes reserved = 0;  ///< More than the holdings, if the allocator keeps some out of sight.
  /// Where a block is, or last was, and its size there.
  std::function<std::pair<Address, Bytes>(const TraceEvent& allocation)> place;
  ReplayAllocator::Sharing sharing = ReplayAllocator::Sharing::kNever;
  /// The request that has just failed, if any.
  const TraceEvent* failed = nullptr;
  Nanos lag{};  ///< See Timing.
};

Layout describe_layout(const Scene& scene);

/// The allocations of the blocks that are live after the first `played` events, in their order.
std::vector<const TraceEvent*> live_blocks(const Trace& trace, std::size_t played);

}  // namespace tally
