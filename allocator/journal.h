// Enters what happens on one device in its account, and tells the observers.
// Lock: the device's.
#pragma once

#include <optional>
#include <vector>

#include "accounting/ledger.h"
#include "accounting/memory_event.h"
#include "allocator/range.h"

namespace tally {

class Journal {
 public:
  using Kind = MemoryEvent::Kind;

  Journal(Device device, Account& account)
      : device_(device), tally_(account.tally), census_(account.census) {}

  void add_observer(Observer& observer) { observers_.push_back(&observer); }
  void remove_observer(Observer& observer) noexcept { std::erase(observers_, &observer); }
  bool observed() const { return !observers_.empty(); }

  // These two tell no observer, as a hit has none.
  void count_allocation(const Range& block, Band band) {
    tally_.count_allocation(block.requested, block.size);
    census_.blocks.allocated(band, block.size, block.requested);
  }
  void count_free(const Range& block, Band band) {
    tally_.count_free(block.requested, block.size);
    census_.blocks.freed(band, block.size, block.requested);
  }

  /// A freed block has to wait before it is reused, or has done so.
  void began_pending(const Range& block) {
    tally_.pending += block.size;
    census_.blocks.began_pending(block.region->band, block.size, block.requested);
  }
  void ended_pending(const Range& block) {
    tally_.pending -= block.size;
    census_.blocks.ended_pending(block.region->band, block.size, block.requested);
  }

  /// For an event of one block. `stream` is by default the block's own.
  void note(Kind kind, const Range& block, std::optional<Stream> stream = {}) const {
    if (observed()) tell(kind, block, stream);
  }

  /// Several pools may have one name.
  void pool_created(PoolName name);
  void last_pool_dropped(PoolName name);

  /// Addresses of a region become usable, or stop being so. For a segment that is all of them.
  void gained(const Region& region, Address address, Bytes size);
  void lost(const Region& region, Address address, Bytes size);

  /// The device has given memory, or taken it back, in driver calls that lasted `taken`.
  void bought(Bytes size, Nanos taken);
  void returned(Bytes size, Nanos taken);
  /// Unlike the ledger's total, never reset.
  Bytes returned_in_all() const { return returned_in_all_; }

  /// For an event of the whole device.
  void note(Kind kind, Bytes size) const { tell({.kind = kind, .size = size, .requested = size}); }

 private:
  void tell(MemoryEvent event) const;
  void tell(Kind kind, const Range& block, std::optional<Stream> stream) const;
  void tell(Kind kind, const Region& region, Address address, Bytes size) const;

  const Device device_;
  Tally& tally_;
  Census& census_;
  std::vector<Observer*> observers_;
  Bytes returned_in_all_ = 0;
};

}  // namespace tally
