// The contents of paused blocks, in pinned host memory. Each block's copy is contiguous.
// Lock: the device lock. One thread at a time may be inside: see device/pauses.h.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "allocator/driver/device_driver.h"
#include "allocator/heap/range.h"

namespace tally {

class HostCopies {
 public:
  explicit HostCopies(DeviceDriver& driver) : driver_(driver) {}

  /// Takes host memory for *new* copies of these spans. Throws Errc::kOutOfMemory if there is too
  /// little.
  void make_room(const std::vector<Span>& blocks) TALLY_DEVICE_LOCK_ONLY;

  /// Queues transfers of the parts that lie in `span`: to the new copies, or from the others.
  void queue(const DevicePass& pass, Span span, Direction direction) TALLY_DEVICE_LOCK_ONLY;
  /// Waits for the queued copies, if there are any.
  void wait(const DevicePass& pass) TALLY_DEVICE_LOCK_ONLY;
  /// The new copies are complete.
  void accept_new() noexcept TALLY_REQUIRES(device_lock) { copies_.merge(new_copies_); }
  void drop_new() noexcept TALLY_REQUIRES(device_lock);

  /// Drops the parts of copies that lie in `span`. Throws only if that cuts one in two.
  void forget(Span span) TALLY_REQUIRES(device_lock);
  /// Frees the host memory that holds no copy. What the driver refuses waits for the next call.
  void free_unused(const DevicePass& pass) TALLY_DEVICE_LOCK_ONLY;
  bool empty() const TALLY_REQUIRES(device_lock) { return chunks_.empty(); }

 private:
  /// One allocation of pinned memory.
  struct Chunk {
    Address base = 0;
    int copies = 0;
  };
  struct Copy {
    Address host = 0;
    Bytes size = 0;
    Chunk* chunk = nullptr;
  };
  using Copies = std::map<Address, Copy>;

  static Copies::iterator first_in(Copies& copies, Span span);

  DeviceDriver& driver_;
  const int device_ = driver_.device.index;
  std::list<Chunk> chunks_;
  Copies copies_;  // by the block's address
  Copies new_copies_;
  bool queued_ = false;
};

}  // namespace tally
