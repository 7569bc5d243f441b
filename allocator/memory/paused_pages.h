// Takes the pages away from under live blocks, and later puts new ones at the same addresses.
//
// The heap says what is paused: such blocks have Place::kPaused, and the idle ranges between them
// are set aside. If the driver fails half way, some of those addresses still have a page. A block's
// contents are then in that page or in its host copy, so a later restore() loses nothing.
//
// Locks: the device lock, which is unlocked around driver calls, and the mapping lock. One thread
// at a time may be inside, and no graph may be being captured: see DeviceCache::Turn.
#pragma once

#include <vector>

#include "allocator/memory/host_copies.h"
#include "allocator/memory/pager.h"

namespace tally {

class PausedPages {
 public:
  /// Whole pages that lie side by side.
  struct Run : Span {
    Extent* extent = nullptr;
  };
  using Runs = std::vector<Run>;

  /// What one pause works on.
  struct Batch {
    Runs runs;
    std::vector<Span> blocks;  ///< The live ones.
    std::vector<Span> slices;  ///< The runs, cut into the pieces that are copied at once.
    Bytes live = 0;
  };

  PausedPages(Backend& backend, int device, DeviceMutex& mutex, MappingMutex& mapping_mutex,
              Heap& heap, Journal& journal, StreamTable& streams, Budget& budget, Pager& pager)
      : backend_(backend),
        mutex_(mutex),
        mapping_mutex_(mapping_mutex),
        heap_(heap),
        journal_(journal),
        streams_(streams),
        budget_(budget),
        pager_(pager),
        copies_(backend, device, mutex) {}

  // In these two, a null region means all memory.
  /// The pages that are on the device. Changes nothing.
  Batch plan(Region region) TALLY_REQUIRES(device_lock, mapping_lock);
  Runs paused(Region region) TALLY_REQUIRES(device_lock);

  /// From now on the batch counts as paused, and no request is served from it.
  void mark(const Batch& batch) TALLY_REQUIRES(device_lock, mapping_lock);
  /// Undoes mark(), before any page has gone.
  void cancel(const DevicePass& pass, const Batch& batch) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  /// Unmaps a marked batch, after saving the blocks that copies() has room for. No work may be
  /// using it.
  void evict(const DevicePass& pass, const Batch& batch) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// The device memory that restore() would take.
  Bytes missing(const Runs& runs) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  /// Maps paused runs again, copies their contents back, and gives the bytes of their live blocks.
  /// If it throws they stay paused. Errc::kOutOfMemory also stands for the limit.
  Bytes restore(const DevicePass& pass, const Runs& runs) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);

  /// Gives up the addresses and the host copies that paused blocks have left by being freed.
  void prune(const DevicePass& pass, const GraphMemory* spared) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  bool may_have_any() const TALLY_REQUIRES(device_lock) {
    return !copies_.empty() || !heap_.set_aside().empty();
  }

  HostCopies& copies() { return copies_; }

 private:
  Runs runs_of(Region region, bool (*belongs)(const Range&)) TALLY_REQUIRES(device_lock);
  Bytes mapped_in(Span span) TALLY_REQUIRES(mapping_lock);
  /// Maps the next slice of `run`, adds its new pages to `created`, and gives its end.
  Address map_slice(const Run& run, Address from, Bytes largest_page, std::vector<Span>& created)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void unmap_again(const DevicePass& pass, const std::vector<Span>& created)
      TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  Bytes unmark(const DevicePass& pass, const Runs& runs) TALLY_REQUIRES(device_lock)
      TALLY_EXCLUDES(mapping_lock);
  void flag_pages(Span span, bool paused) TALLY_REQUIRES(mapping_lock);
  void make_holes_of_idle_pages(const Run& run, const GraphMemory* spared)
      TALLY_REQUIRES(device_lock, mapping_lock);
  /// Unmaps the whole pages that a failure has left in `idle`. Gives the part that then has none.
  Span clear_of_pages(Span idle) TALLY_REQUIRES(device_lock, mapping_lock);
  void forget_spent_copies() TALLY_REQUIRES(device_lock);

  Backend& backend_;
  DeviceMutex& mutex_;
  MappingMutex& mapping_mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  StreamTable& streams_ TALLY_GUARDED_BY(device_lock);
  Budget& budget_ TALLY_GUARDED_BY(device_lock);
  Pager& pager_;
  HostCopies copies_;
};

}  // namespace tally
