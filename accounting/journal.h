// The only writer of one device's counts, and the only source of its events. An event goes to the
// device's ring, if that is on, and to each observer.
// Lock: the device lock.
#pragma once

#include <vector>

#include "accounting/ledger.h"
#include "accounting/memory_event.h"

namespace tally {

class Journal {
 public:
  using Kind = MemoryEvent::Kind;

  /// What the counts need to know of a block. `band` is 0 for a small block and 1 for a large one.
  struct Block {
    std::size_t band = 0;
    Bytes size = 0;
    Bytes requested = 0;
    bool on_device = true;  ///< The statistics count no others, as those take no reserved memory.
  };

  /// Addresses that have memory behind them: a segment, or a run of pages.
  struct Span {
    std::size_t band = 0;
    bool paged = false;
    std::uint64_t address = 0;
    Bytes size = 0;
    std::uintptr_t stream = 0;
    PoolName pool;
  };

  Journal(Device device, Account& account)
      : tally_(account.tally),
        statistics_(account.statistics),
        ring_(account.events),
        account_(account),
        device_(device) {}

  const Tally& tally() const { return tally_; }
  const Statistics& statistics() const { return statistics_; }
  /// All the bytes that have gone back to the driver. Unlike the tally's total, it is never reset.
  Bytes returned_in_all() const { return returned_in_all_; }

  // Events.
  void add_observer(Observer& observer) { observers_.push_back(&observer); }
  void remove_observer(Observer& observer) noexcept { std::erase(observers_, &observer); }
  bool has_observers() const { return !observers_.empty(); }
  /// If not, a caller need not put together an event for a block of this size.
  bool wants_events(Bytes size) const { return ring_.wants_block(size) || has_observers(); }
  /// Fills in the device and its levels.
  void publish(MemoryEvent event) noexcept {
    event.device = device_;
    event.allocated = tally_.allocated;
    event.reserved = tally_.reserved;
    if (ring_.on() && event.kind < Kind::kReusable) ring_.add(event);
    for (Observer* const observer : observers_) observer->observe(event);
  }

  // Blocks. These only count: the caller publishes the event, if one is wanted.
  void count_allocation(Block block) {
    tally_.count_allocation(block.requested, block.size);
    if (block.on_device) statistics_.blocks.allocated(block.band, block.size, block.requested);
  }
  void count_free(Block block) {
    tally_.count_free(block.requested, block.size);
    if (block.on_device) statistics_.blocks.freed(block.band, block.size, block.requested);
  }
  /// A freed block has to wait before it can be reused.
  void begin_pending(Block block);
  void end_pending(Block block);

  /// A live or pending block changes its place. One that ends counts as going to the device.
  void count_relocation(Place from, Place to, Bytes size);
  /// For the statistics: a block has just come to the device, or left it.
  void count_crossing(Block block, bool pending);

  /// A gap is a free range that shares a segment with another range.
  void add_gap(std::size_t band, Bytes size) {
    statistics_.gaps.add(band, 1);
    statistics_.gap_bytes.add(band, size);
  }
  void remove_gap(std::size_t band, Bytes size) {
    statistics_.gaps.remove(band, 1);
    statistics_.gap_bytes.remove(band, size);
  }

  // Memory. A page move removes one span and adds another, with no growth.
  void add_span(const Span& span);
  void remove_span(const Span& span);
  /// `taken` is how long the driver's calls took.
  void count_growth(Bytes size, Nanos taken);
  void count_return(Bytes size, Nanos taken);
  void count_given_to_others(Bytes size) TALLY_NO_LOCK_ANALYSIS {
    account_.given_to_others += size;
  }
  void count_wait_for_others(Nanos time) TALLY_NO_LOCK_ANALYSIS {
    account_.waited_for_others += time;
  }
  void count_move(std::size_t pages, Bytes size);

  // Pools. Several may have the same name.
  void add_pool(PoolId id, PoolName name);
  void note_pool_released(PoolId id);
  void remove_pool_name(PoolName name);

  /// `kind` is from kPause to kBringBack.
  void note_pause(Kind kind, Bytes size) { publish({.kind = kind, .size = size}); }
  void note_paused_names(std::string_view names) TALLY_NO_LOCK_ANALYSIS {
    account_.paused_names.set(names);
    refresh_mirror();
  }

  // Releases and shortages.
  void note_release_request() { publish({.kind = Kind::kReleaseRequest}); }
  void count_release(Bytes size);
  void count_deferred_release() { ++tally_.releases_deferred; }
  void count_skipped_release() { ++tally_.releases_skipped; }
  void count_wait_for_all_streams() { ++statistics_.waits; }
  void count_retry() { ++statistics_.retries; }
  /// `room` is how much of the device the job could have had.
  void count_out_of_memory(const MemoryEvent& request, Bytes room);
  void note_limit(Bytes limit) { publish_size(Kind::kLimit, limit); }
  void note_step(std::uint64_t number) { publish_size(Kind::kStep, number); }

  /// For memory calls that have neither given memory nor taken it back.
  void count_driver_time(Nanos taken) TALLY_NO_LOCK_ANALYSIS { account_.driver_time += taken; }
  void refresh_mirror() const TALLY_NO_LOCK_ANALYSIS {
    if (account_.mirror != nullptr) account_.refresh_mirror();
  }

 private:
  void publish_size(Kind kind, Bytes size);
  void publish_span(Kind kind, const Span& span);

  Tally& tally_;
  Statistics& statistics_;
  EventRing& ring_;
  Account& account_;
  std::vector<Observer*> observers_;
  const Device device_;
  Bytes returned_in_all_ = 0;
};

}  // namespace tally
