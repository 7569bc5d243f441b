// An ordered map whose keys are addresses at least 2 MiB apart, so that each has a slot of its own.
// A miss looks up several for each page that it moves, and a tree would take two thirds of its
// time. An insertion that throws changes nothing.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "backends/backend.h"
#include "base/text.h"

namespace tally {

template <typename Value>
class AddressMap {
 public:
  struct Entry {
    Address address = 0;  ///< 0 in an empty slot.
    Value value{};
  };

  void insert(Address address, Value value) {
    Chunk& chunk = chunks_[round_down(address, kSpan)];
    Entry& slot = chunk.slots[slot_of(address)];
    if (slot.address != 0) {
      throw Error(Errc::kInvalidArgument, "two pages within 2 MiB at ", hex(address));
    }
    slot = {address, value};
    ++chunk.used;
  }

  /// `address` is a key.
  void erase(Address address) noexcept {
    const auto chunk = chunks_.find(round_down(address, kSpan));
    chunk->second.slots[slot_of(address)] = {};
    if (--chunk->second.used == 0) chunks_.erase(chunk);
  }

  /// Visits the entries in [from, to) in rising order, until `visit` says false.
  template <typename Visit>
  void for_each(Address from, Address to, Visit visit) const {
    for (auto it = chunks_.lower_bound(round_down(from, kSpan));
         it != chunks_.end() && it->first < to; ++it) {
      const auto& [base, chunk] = *it;
      const std::size_t last = slot_of(std::min(to - 1, base + kSpan - 1));
      for (std::size_t i = slot_of(std::max(from, base)); i <= last; ++i) {
        if (within(chunk.slots[i], from, to) && !visit(chunk.slots[i])) return;
      }
    }
  }

  /// The last entry in [from, to), or null.
  const Entry* last_in(Address from, Address to) const {
    for (auto it = chunks_.lower_bound(to); it != chunks_.begin();) {
      const auto& [base, chunk] = *--it;
      if (base + kSpan <= from) break;
      const std::size_t first = slot_of(std::max(from, base));
      for (std::size_t i = slot_of(std::min(to - 1, base + kSpan - 1)) + 1; i > first; --i) {
        if (within(chunk.slots[i - 1], from, to)) return &chunk.slots[i - 1];
      }
    }
    return nullptr;
  }

 private:
  static constexpr Bytes kSlot = 2 * kMiB;
  static constexpr Bytes kSpan = 2 * kGiB;

  struct Chunk {
    std::vector<Entry> slots = std::vector<Entry>(kSpan / kSlot);
    std::size_t used = 0;
  };

  static std::size_t slot_of(Address address) { return address % kSpan / kSlot; }
  static bool within(const Entry& entry, Address from, Address to) {
    return entry.address != 0 && entry.address >= from && entry.address < to;
  }

  std::map<Address, Chunk> chunks_;  // by their first address
};

}  // namespace tally
