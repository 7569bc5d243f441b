// Where a CUDA driver would put segments. `sim` counts addresses upward and never uses one again,
// but PyTorch takes the lowest of equal blocks, so its model needs the real order. The driver gets
// its addresses from mmap, which gives the top of the highest gap that is large enough.
#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "backends/backend.h"

namespace tally {

class AddressOrder {
 public:
  Address take(Bytes size) {
    const auto gap =
        std::ranges::find_if(gaps_, [&](const auto& it) { return it.second - it.first >= size; });
    if (gap == gaps_.end()) throw Error(Errc::kOutOfMemory, "out of addresses");
    const Address base = gap->second -= size;
    if (base == gap->first) gaps_.erase(gap);
    return base;
  }

  void give_back(Address base, Bytes size) {
    const auto above = gaps_.extract(base + size);
    const Address end = above ? above.mapped() : base + size;
    const auto below = gaps_.upper_bound(base);
    gaps_[below != gaps_.end() && below->second == base ? below->first : base] = end;
  }

 private:
  std::map<Address, Address, std::greater<>> gaps_{{0, Address{1} << 62}};  // to their ends
};

}  // namespace tally
