// The contents of paused blocks, in pinned host memory. Each block's copy is contiguous.
// Lock: the device lock, which is unlocked around driver calls. One thread at a time may be inside,
// and no graph may be being captured: see DeviceCache::Turn.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "allocator/heap/range.h"
#include "base/device_locks.h"

namespace tally {

class HostCopies {
 public:
  HostCopies(Backend& backend, int device, DeviceMutex& mutex)
      : backend_(backend), device_(device), mutex_(mutex) {}

  /// Takes host memory for *new* copies of these spans. Throws Errc::kOutOfMemory if there is too
  /// little.
  void make_room(const std::vector<Span>& blocks) TALLY_REQUIRES(device_lock);

  // These two queue transfers of the parts that lie in `span`: to the new copies, and from the
  // others.
  void queue_save(const DevicePass& pass, Span span) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void queue_restore(const DevicePass& pass, Span span) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Waits for the queued copies, if there are any.
  void wait(const DevicePass& pass) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// The new copies are complete.
  void accept_new() noexcept TALLY_REQUIRES(device_lock) { copies_.merge(new_copies_); }
  void drop_new() noexcept TALLY_REQUIRES(device_lock);

  /// Drops the parts of copies that lie in `span`. Throws only if that cuts one in two.
  void forget(Span span) TALLY_REQUIRES(device_lock);
  /// Frees the host memory that holds no copy. What the driver refuses waits for the next call.
  void free_unused(const DevicePass& pass) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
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
  void queue(const DevicePass& pass, Span span, Direction direction) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  Backend& backend_;
  const int device_;
  DeviceMutex& mutex_;
  std::list<Chunk> chunks_;
  Copies copies_;  // by the block's address
  Copies new_copies_;
  bool queued_ = false;
};

}  // namespace tally
