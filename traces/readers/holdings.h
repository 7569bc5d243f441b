// The memory that an allocator holds from its devices, by address.
// Invariant: no two holdings of a device overlap.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <utility>

#include "backends/backend.h"

namespace tally {

/// A segment, or a run of pages.
struct Holding {
  Address address = 0;
  Bytes size = 0;
  Bytes page = 0;  ///< The size of the parts that can be given back one by one; 0 for a segment.
  std::uint32_t stream = 0;
  std::uint32_t pool = 0;
  std::uint8_t device = 0;

  Address end() const { return address + size; }
};

class Holdings {
 public:
  using Map = std::map<std::pair<std::uint8_t, Address>, Holding>;

  const Map& all() const { return map_; }
  Bytes bytes() const { return bytes_; }

  /// Takes the place of whatever was at those addresses.
  void add(const Holding& holding) {
    remove(holding);
    insert(holding);
  }

  /// Removes the addresses of `range`, and keeps the parts of holdings on either side.
  void remove(const Holding& range) {
    while (const Holding* const found = first_in(range.device, range.address, range.size)) {
      Holding front = *found;
      Holding back = front;
      map_.erase({front.device, front.address});
      bytes_ -= front.size;
      back.size = excess(front.end(), range.end());
      back.address = range.end();
      front.size = excess(range.address, front.address);
      insert(front);
      insert(back);
    }
  }

  /// The lowest holding that overlaps the given addresses, or null.
  const Holding* first_in(std::uint8_t device, Address address, Bytes size = 1) const {
    if (size == 0) return nullptr;
    const auto after = map_.upper_bound({device, address});
    if (after != map_.begin()) {
      const Holding& before = std::prev(after)->second;
      if (before.device == device && before.end() > address) return &before;
    }
    const bool inside = after != map_.end() && after->second.device == device &&
                        after->second.address < address + size;
    return inside ? &after->second : nullptr;
  }

 private:
  void insert(const Holding& holding) {
    if (holding.size == 0) return;
    map_.emplace(std::pair(holding.device, holding.address), holding);
    bytes_ += holding.size;
  }

  Map map_;
  Bytes bytes_ = 0;
};

}  // namespace tally
