// Blocks that have overflowed: their pages are in host memory, where the device can reach them.
//
// A large one has an address reservation to itself, and small ones of a stream share one of a
// single page. A reservation is wholly on the host or wholly on the device, so no copy or fill
// spans both kinds of page. Its host pages go back once its last block has been freed.
//
// Locks: the device lock and the mapping lock.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "allocator/memory/memory.h"
#include "allocator/streams/streams.h"

namespace tally {

class HostPages {
 public:
  HostPages(Memory& memory, Streams& streams) : memory_(memory), streams_(streams) {}

  /// What is wrong with host pages, or nothing. Until they have passed a trial, this makes one,
  /// which waits for the whole device.
  std::string find_fault() TALLY_DEVICE_LOCK_ONLY;
  /// Claims a block on the host. Errc::kOutOfMemory says why there is no room for it.
  Range* allocate(const Miss& miss) TALLY_DEVICE_LOCK_ONLY;

  // For these, no work may be using the blocks. One thread at a time: see device/pauses.h.
  /// The bases of the reservations that are on the host and may come back, the smallest first.
  std::vector<Address> reservations() TALLY_REQUIRES(device_lock);
  /// Moves one to the device, and gives the bytes of its live blocks. Errc::kOutOfMemory means that
  /// there is no room, and that nothing has changed.
  Bytes bring_back(const DevicePass& pass, Address base) TALLY_DEVICE_LOCK_ONLY;
  /// Ends a move that the driver has failed in the middle of, if there is one.
  Bytes finish_move(const DevicePass& pass) TALLY_DEVICE_LOCK_ONLY;

 private:
  /// The device pages are filled at scratch addresses, and only then take the host pages' place.
  struct Move {
    Extent* extent = nullptr;
    Span span;
    Range* scratch = nullptr;
    bool filled = false;
  };

  Range* find_room_beside_small_blocks(const Miss& miss) TALLY_REQUIRES(device_lock);
  /// Gives the range of the new pages, which is set aside. Its reservation has one user.
  Range* add_pages(FreeList& free_list, Bytes size, Bytes alignment, bool on_host) TALLY_BOTH_LOCKS;
  void swap_pages(const Move& move) TALLY_REQUIRES(mapping_lock) TALLY_EXCLUDES(device_lock);

  Memory& memory_;
  Streams& streams_;
  bool trusted_ TALLY_GUARDED_BY(device_lock) = false;
  std::optional<Move> move_ TALLY_GUARDED_BY(device_lock);
};

}  // namespace tally
