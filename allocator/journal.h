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

  void set_observers(std::vector<Observer*> observers) { observers_ = std::move(observers); }

  void allocated(const Range& block, Band band) {
    tally_.count_allocation(block.requested, block.size);
    census_.blocks.add(band, 1);
    census_.bytes.add(band, block.size);
    census_.active_blocks.add(band, 1);
    census_.active_bytes.add(band, block.size);
    census_.active_requested.add(band, block.requested);
    if (!observers_.empty()) tell(Kind::kAllocate, block);
  }

  void freed(const Range& block, Band band) {
    tally_.count_free(block.requested, block.size);
    census_.blocks.remove(band, 1);
    census_.bytes.remove(band, block.size);
    if (!observers_.empty()) tell(Kind::kFree, block);
  }

  void reusable(const Range& block, Band band) {
    census_.active_blocks.remove(band, 1);
    census_.active_bytes.remove(band, block.size);
    census_.active_requested.remove(band, block.requested);
    if (!observers_.empty()) tell(Kind::kReusable, block);
  }

  /// Addresses of a region become usable, or stop being so. For a segment that is all of them.
  void gained(const Region& region, Address address, Bytes size);
  void lost(const Region& region, Address address, Bytes size);

  /// The device has given memory, or taken it back, in driver calls that lasted `taken`.
  void bought(Bytes size, Nanos taken);
  void returned(Bytes size, Nanos taken);

  void recorded(const Range& block, Stream stream) const {
    if (!observers_.empty()) tell(Kind::kRecordStream, block, stream);
  }
  /// For an event of the whole device.
  void note(Kind kind, Bytes size) const { tell({.kind = kind, .size = size, .requested = size}); }

 private:
  void tell(MemoryEvent event) const;
  void tell(Kind kind, const Range& block, std::optional<Stream> stream = {}) const;
  void tell(Kind kind, const Region& region, Address address, Bytes size) const;

  const Device device_;
  Tally& tally_;
  Census& census_;
  std::vector<Observer*> observers_;
};

}  // namespace tally
