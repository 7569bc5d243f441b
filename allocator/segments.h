// Buys and gives back plain segments: for mode=segments, private pools and pinned memory, and for
// any request that the driver has no address range for.
// Lock: the device's, which is let go of around every call that buys or frees. The mapping mutex is
// never held then: freeing may wait for the device, and a pool's source is a user's callback.
#pragma once

#include "allocator/pool.h"
#include "allocator/store.h"

namespace tally {

class Segments {
 public:
  explicit Segments(Store& store) : store_(store), heap_(store.heap) {}

  /// How much buy() would ask for.
  Bytes size_for(const Miss& miss) const;

  /// Claims a block in a new segment. Throws if the driver fails; null if the limit leaves no room.
  Range* buy(Lock& lock, const Miss& miss);

  /// Marks about `wanted` bytes of wholly idle segments as draining, and says how many. One that is
  /// mostly surplus goes whole, and with `at_least` any that it takes. Those of pools that nobody
  /// refers to are drained regardless.
  Bytes drain(Bytes wanted, bool at_least = false);

  /// Takes back the smallest draining segment that `miss` fits in, if there is one.
  void reclaim(const Miss& miss);

  /// Whether free_drained() has anything to do.
  bool any_ready() const;
  /// Frees the draining segments whose epoch is safe. May wait for the whole device.
  void free_drained(Lock& lock);

  /// Segments that other threads are freeing at this moment.
  int leaving() const { return leaving_; }
  void forget_other_threads() { leaving_ = 0; }

 private:
  Address allocate(const Region& region);
  void free(const Region& region);
  static bool ready(const Range& range, Epoch safe);

  Store& store_;
  Heap& heap_;
  int leaving_ = 0;
  bool loosely_aligned_ = false;  // a source has given a base that is no multiple of the unit
};

}  // namespace tally
