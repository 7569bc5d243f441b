// Takes the pages away from under live blocks, and later puts new ones at the same addresses.
//
// The heap says what is paused: such blocks have Place::kPaused, and the idle ranges between them
// are set aside. A pause or a resume is *open* until it is committed or undone. An open pause still
// holds the pages that it has unmapped, so undoing it needs no memory and loses nothing, also of
// contents that were to be dropped. If the driver fails in undo() too, it stays open for another
// try.
//
// Invariant: wherever a paused range has a page, its contents are in that page. So a resume fills
// each new page whole, also the parts of blocks that stay paused.
//
// Locks: the device lock and the mapping lock. One thread at a time: see device/pauses.h.
#pragma once

#include <optional>
#include <vector>

#include "allocator/memory/host_copies.h"
#include "allocator/memory/memory.h"
#include "allocator/memory/pause_plan.h"
#include "allocator/streams/streams.h"

namespace tally {

class PausedPages {
 public:
  PausedPages(Memory& memory, Streams& streams) : memory_(memory), streams_(streams) {}

  /// Opens a pause. From now on its ranges count as paused, and no request is served from them.
  /// Gives the bytes of their live blocks.
  Bytes begin_pause(PausePlan plan) TALLY_BOTH_LOCKS;
  /// Throws Errc::kOutOfMemory if the host has no room for what the open pause keeps.
  void make_room() TALLY_DEVICE_LOCK_ONLY { copies_.make_room(pause_->kept); }
  /// Waits for the device and its `peers`, and then copies and unmaps.
  void evict(const DevicePass& pass, std::uint64_t peers) TALLY_DEVICE_LOCK_ONLY;
  void commit_pause(const DevicePass& pass) noexcept TALLY_DEVICE_LOCK_ONLY;

  ResumePlan plan_resume(const PauseTarget& target) TALLY_DEVICE_LOCK_ONLY;
  /// Opens a resume, maps its pages and copies the contents back. Errc::kOutOfMemory also stands
  /// for the limit.
  void restore(const DevicePass& pass, ResumePlan plan) TALLY_DEVICE_LOCK_ONLY;
  /// Gives the bytes of the live blocks.
  Bytes commit_resume(const DevicePass& pass) noexcept TALLY_DEVICE_LOCK_ONLY;

  bool is_open() const TALLY_REQUIRES(device_lock) { return pause_ || resume_; }
  void undo(const DevicePass& pass) TALLY_DEVICE_LOCK_ONLY;

  /// Gives up the addresses and the host copies that paused blocks have left by being freed. Unless
  /// that is `requested`, what graphs may use stays. Nothing may be open.
  void forget_freed(const DevicePass& pass, bool requested) noexcept TALLY_DEVICE_LOCK_ONLY;
  bool may_have_any() const TALLY_REQUIRES(device_lock) {
    return is_open() || !copies_.empty() || !memory_.heap.all(RangeState::kSetAside).empty();
  }

  /// What is paused, for a message: the regions, the objects, and any other memory.
  std::string names() const TALLY_REQUIRES(device_lock);

 private:
  using PageCursor = std::vector<Span>::const_iterator;

  /// Maps the next slice of the open resume's pages, and gives the first page after it.
  PageCursor map_slice(PageCursor first) TALLY_DEVICE_LOCK_ONLY;
  void flag_pages(bool paused) TALLY_BOTH_LOCKS;
  Bytes unmark(const PausedRun& run) noexcept TALLY_REQUIRES(device_lock);
  /// Nothing will be copied back to these addresses.
  void forget(Span span) TALLY_REQUIRES(device_lock);
  /// The paused ranges that are no blocks. Forgets the contents of those that no graph may use.
  PausedRuns find_idle(bool of_graphs_too) TALLY_REQUIRES(device_lock);
  /// Its whole granules become holes. What is left beside them is free again if it has its page.
  void give_up(const PausedRun& idle) TALLY_BOTH_LOCKS;
  bool is_mapped(Span span) const TALLY_REQUIRES(mapping_lock);
  /// A transaction on the page table.
  template <typename Call>
  auto with_table(Call call) TALLY_BOTH_LOCKS {
    return memory_.driver.transact_pages(
        [&]() TALLY_REQUIRES(mapping_lock) { return call(memory_.table); });
  }

  Memory& memory_;
  Streams& streams_;
  // A page of the CPU loses its contents as it is unmapped, so there that waits for the commit.
  const bool parks_ = memory_.driver.device.is_gpu();
  HostCopies copies_{memory_.driver};
  ObjectBlocks objects_ TALLY_GUARDED_BY(device_lock);  // the paused ones
  // What is open. Only the thread whose turn it is uses these.
  std::optional<PausePlan> pause_;
  std::optional<ResumePlan> resume_;
};

}  // namespace tally
