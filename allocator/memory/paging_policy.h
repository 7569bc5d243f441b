// Decides how large new pages are, and when idle pages should stay where they are. It works on
// numbers alone, and learns what the driver charges from the calls that it is told of.
//
// Driver time has a price in memory. A job may spend a small share of its time in the driver. What
// it spends beyond that is a *debt*, and the deeper a debt, the more memory is given to end it:
//  - Creating pages makes new ones larger. A call costs the same for any size of page, while each
//    gap between live blocks strands about one page.
//  - Returning pages and creating them again, as after empty_cache(), does so far more quickly,
//    as long as the job's releases show that it leaves few gaps.
//  - Moving pages widens the *margin*: the bytes that are created although idle ones could move.
//    Freed neighbours then get the chance to merge, and the moves die out. A hard limit on moves
//    would be wrong, as one refusal can raise the peak by a whole request.
// That the job fits comes first. Pages get smaller as it nears the ceiling, and when memory is
// short there is no margin.
//
// Lock: the device lock.
#pragma once

#include <chrono>

#include "accounting/tally.h"
#include "allocator/heap/range.h"
#include "base/nanos.h"

namespace tally {

/// `make sensitivity` halves and doubles each of them.
struct PagingConstants {
  double time_share = 0.0035;  ///< At which debts are paid off. Lost in the noise of a step's time.

  double page_mib = 8;  ///< With no debt. Half of it costs a quarter more time, for little memory.
  double patience_ms = 50;    ///< The debt at which pages are four times that. Too short to notice.
  double pages_in_heap = 64;  ///< At least, so that a few gaps waste little of a small job.
  double pages_in_room = 1024;  ///< At least, in what is left below the ceiling: one for each gap.
  /// The same two for pages that replace returned ones. Those tend to be returned again before
  /// gaps can form, and the job's peak is known by then.
  double refill_patience_ms = 10;
  double refills_in_room = 16;
  double refill_gaps = 0.25;  ///< The most that a release may leave idle, of what it returns.

  /// Of a short gap, what has to be whole pages for those to move. The rest becomes two slivers,
  /// where the whole gap could still have served a block.
  double least_yield = 0.8;
  double least_margin = 0.005;  ///< Of the peak. So little saves the moves of a job that grows.
  /// The debt that any job runs up in settling: enough to move each page once or twice.
  double moves_per_gib = 170;
  double moves_of_any_job = 70;
  double margin_at_allowance = 0.1;  ///< Of the peak, at that debt. It goes with the debt's square.

  // For blocks that grow by being copied into a slightly larger one, as a cache of keys and values
  // does. Packed tightly, they would have to move again and again.
  double near_miss = 0.125;     ///< By how much of its size a request may miss, and look like one.
  double least_apart_mib = 32;  ///< From here on, stranding a page for each is affordable.
  double headroom = 16;         ///< How many times its size such a block can grow in place.
  double spares = 4;            ///< For smaller ones: enough for freed neighbours to merge.

  bool operator==(const PagingConstants&) const = default;
};

class PagingPolicy {
 public:
  PagingConstants constants;

  /// A request for `size` bytes has missed. Says where it should add pages.
  Zone note_miss(const Tally& tally, Bytes size, Nanos now);
  /// `held` bytes of pages are held now.
  void note_creation(Nanos took, Bytes held);
  /// `each` is for one page, with the later removal of its old mapping. Moves are `forced` when
  /// memory is short.
  void note_moves(Nanos each, std::size_t pages, bool forced);
  void note_return(Nanos took) { refill_debt_ += took; }
  /// `going` bytes of idle pages are on their way back to the driver, and `staying` are not.
  void note_release(Bytes going, Bytes staying);

  /// A power of two, or 0. `heap` includes the request. Where it is `shared` by several streams,
  /// each has gaps of its own.
  Bytes page_size(Bytes heap, Bytes ceiling, bool shared) const;
  /// How much to create for a medium block, which the next ones then share. 0 unless returned pages
  /// are being replaced: otherwise it could raise the peak.
  Bytes least_page(Bytes size, Bytes held) const;
  /// Whether the page that a block shares with the next should be the smallest. Of blocks that pile
  /// up, the one that stays longer pins it.
  bool ends_small(Bytes size) const;
  /// Whether to create `size` bytes although idle pages could move. If so, the margin is charged.
  bool spare_moves(Bytes size, Bytes held);
  bool is_slowed_by_forced_moves() const { return forced_debt_ > std::chrono::seconds(2); }

  /// A free range of this size, or more, is nearly large enough for a request of `size`.
  Bytes nearly(Bytes size) const;
  /// How to help a request that has such a range, in case it is a growing block.
  struct Help {
    bool new_pages = false;  ///< Its freed predecessors then keep theirs, and merge.
    Bytes headroom = 0;      ///< Unmapped addresses beside it, for its successors to grow into.
  };
  /// Its best window lacks `missing` bytes.
  Help note_near_miss(Bytes size, Bytes missing, Bytes held, Bytes capacity);

 private:
  using Seconds = std::chrono::duration<double>;

  /// The miss raises the peak by `rise`.
  Zone choose_zone(const Tally& tally, Bytes size, Bytes rise);
  /// Whether so much is a heap with pages of the full size, whose pinning would matter.
  bool is_pile(Bytes size) const;

  Nanos last_miss_{};
  Seconds creation_debt_{};
  Seconds refill_debt_{};
  bool leaves_gaps_ = false;
  Seconds forced_debt_{};
  // It counts moves, so that one call that was held up does not look like many.
  double move_debt_ = 0;
  Seconds move_price_{};
  Bytes spared_ = 0;  // how much of the margin has been used

  Bytes small_spared_ = 0;  // and not yet grown into

  Bytes peak_ = 0;  // of live bytes, since the last release
  Bytes highest_peak_ = 0;
  Bytes most_held_ = 0;

  Bytes allocated_ever_ = 0;
  Bytes freed_ever_ = 0;

  Bytes loaded_ = 0;  // the growth with next to no frees
  Bytes room_for_neighbours_ = 0;
  Bytes last_large_ = 0;
  bool last_was_smaller_ = false;
  std::uint64_t turns_ = 0;

  bool is_near_miss_ = false;  // the latest miss
  Bytes last_near_miss_ = 0;
  std::uint64_t near_misses_ = 0;  // of about that size, in a row
};

}  // namespace tally
