// Gives a request that has missed its pages: it moves idle ones side by side, and creates the rest.
//
// Queued work follows the physical page. A moved page takes its epoch along to the new address.
// Its old address stays mapped, as a *stale* range with that epoch, until the epoch is safe. If
// that work may be unfinished, the stream is made to end it before its next kernel starts.
//
// Locks: the device lock and the mapping lock.
#pragma once

#include <vector>

#include "allocator/memory/memory.h"
#include "allocator/memory/page_plan.h"
#include "allocator/streams/streams.h"

namespace tally {

class Pager {
 public:
  Pager(Memory& memory, Streams& streams) : memory_(memory), streams_(streams) {}

  /// Reserves addresses for a request that has no window. False if the driver has none to give.
  bool add_addresses(const Miss& miss) TALLY_BOTH_LOCKS;
  /// Claims a block at `best`, unless it seems to need room to grow. All or nothing: throws if the
  /// driver fails, and gives null if the limit leaves no room.
  Range* serve(const Search& search, Window best) TALLY_BOTH_LOCKS;
  /// The same for a request that has to be at `window`.
  Range* fill(const Search& search, const Window& window, bool may_move = true) TALLY_BOTH_LOCKS;

 private:
  struct Claim {
    Range* range = nullptr;
    Span span;
    enum class Kind : std::uint8_t { kInPlace, kHole, kDonor } kind = Kind::kInPlace;
  };

  Bytes usual_reservation(const Miss& miss) const TALLY_REQUIRES(device_lock);
  bool is_near_headroom(Bytes more) const TALLY_REQUIRES(device_lock);
  Bytes page_size_for(const Search& search) const TALLY_BOTH_LOCKS;
  PagePlan plan_for(const Search& search, const Window& window, bool may_move) TALLY_BOTH_LOCKS;
  bool may_move_now(const PagePlan& plan, StreamState& stream) TALLY_REQUIRES(device_lock);
  std::vector<Claim> claim(const Miss& miss, const Window& window,
                           const PagePlan& plan) TALLY_BOTH_LOCKS;
  Range* commit(const Miss& miss, Address start, const std::vector<Claim>& claims)
      TALLY_REQUIRES(device_lock);
  void undo(const std::vector<Claim>& claims) TALLY_BOTH_LOCKS;
  /// `took` is the time for all the mappings of the plan.
  void pay_for(const Search& search, const PagePlan& plan, Nanos took) TALLY_BOTH_LOCKS;

  Memory& memory_;
  Streams& streams_;

  std::atomic_flag told_of_slow_moves_;
};

}  // namespace tally
