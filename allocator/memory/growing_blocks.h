// Notices blocks that grow by being copied into a slightly larger one, as a cache of keys and
// values does at each token. Each freed block is then a little too small for the next request.
// Packed tightly, they would have to be moved again and again.
// Lock: the device lock.
#pragma once

#include <utility>

#include "base/bytes.h"

namespace tally {

class GrowingBlocks {
 public:
  /// A free range of this size, or more, is nearly large enough for a request of `size`.
  static Bytes nearly(Bytes size) { return size - size / 8; }

  /// A request has only just failed to fit in a free range. Says whether that has now happened to
  /// several of about its size in a row.
  bool note_near_miss(Bytes size) {
    const Bytes last = std::exchange(last_size_, size);
    repeats_ = size >= nearly(last) && last >= nearly(size) ? repeats_ + 1 : 0;
    return repeats_ >= 3;
  }

 private:
  Bytes last_size_ = 0;
  std::uint64_t repeats_ = 0;
};

}  // namespace tally
