// Blocks that have overflowed: their pages are in host memory, where the device can reach them.
//
// A large one has an address reservation to itself, and small ones of a stream share one of a
// single page. A reservation is wholly on the host or wholly on the device, so no copy or fill
// spans both kinds of page. Its host pages go back once its last block has been freed.
//
// Locks: the device lock, which is unlocked around driver calls, and the mapping lock.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "allocator/memory/pager.h"

namespace tally {

class HostPages {
 public:
  HostPages(Backend& backend, int device, DeviceMutex& mutex, MappingMutex& mapping_mutex,
            Heap& heap, Journal& journal, StreamTable& streams, Budget& budget, Pager& pager)
      : backend_(backend),
        device_(device),
        mutex_(mutex),
        mapping_mutex_(mapping_mutex),
        heap_(heap),
        journal_(journal),
        streams_(streams),
        budget_(budget),
        pager_(pager) {}

  /// The `overflow` setting.
  void set_limit(Bytes limit) TALLY_REQUIRES(device_lock) { limit_ = limit; }
  Bytes limit() const TALLY_REQUIRES(device_lock) { return limit_; }

  bool trusted() const TALLY_REQUIRES(device_lock) { return trusted_; }
  /// Gives what is wrong with host pages, or nothing. Waits for the whole device.
  std::string run_trial(const DevicePass& pass) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// Claims a block on the host. Errc::kOutOfMemory says why there is no room for it.
  Range* allocate(const Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  // For these, no work may be using the blocks. See DeviceCache::Turn too.
  /// The bases of the reservations that are on the host and may come back, the smallest first.
  std::vector<Address> reservations() TALLY_REQUIRES(device_lock);
  /// Moves one to the device, and gives the bytes of its live blocks. Errc::kOutOfMemory means that
  /// there is no room, and that nothing has changed.
  Bytes bring_back(const DevicePass& pass, Address base) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Ends a move that the driver has failed in the middle of, if there is one.
  Bytes finish_move(const DevicePass& pass) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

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
  Range* add_pages(FreeList& free_list, Bytes size, Bytes alignment, bool on_host)
      TALLY_REQUIRES(device_lock, mapping_lock);
  void swap_pages(const Move& move) TALLY_REQUIRES(mapping_lock) TALLY_EXCLUDES(device_lock);

  Backend& backend_;
  const int device_;
  DeviceMutex& mutex_;
  MappingMutex& mapping_mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Budget& budget_ TALLY_GUARDED_BY(device_lock);
  Pager& pager_;
  Bytes limit_ TALLY_GUARDED_BY(device_lock) = 0;
  bool trusted_ TALLY_GUARDED_BY(device_lock) = false;
  std::optional<Move> move_ TALLY_GUARDED_BY(device_lock);
};

}  // namespace tally
