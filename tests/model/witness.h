// Stands between the allocator and a back end, and keeps its own account of what is mapped where,
// which blocks are live, and which work is unfinished. It shares no code with the allocator's.
// It fails the test when memory is handed out or taken away too early, and can make calls fail.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "bench/replay/metered_backend.h"
#include "tests/support/rig.h"

namespace tally::test {

class Witness final : public MeteredBackend {
 public:
  /// Unlike a handle, never reused.
  using StreamId = int;

  Witness(Rig& rig, std::uint32_t seed) : MeteredBackend(rig.backend()), rig_(rig), random_(seed) {}

  /// `stream` is the one whose earlier work may still be on this memory, or -1 for none.
  void block_given(Address address, Bytes size, StreamId stream);
  void block_freed(Address address);
  /// Until `ticket` is done, the block's memory may go only to the streams in `ordered`.
  void work_queued(Address address, std::set<StreamId> ordered, Rig::Ticket ticket);

  /// Until let_go(keeper), these addresses stay mapped, and go to no block unless `reusable`.
  void keep(int keeper, Address address, Bytes size, bool reusable);
  void let_go(int keeper);

  void forget_finished_work();
  Bytes pinned_held() const { return pinned_held_; }
  bool everything_returned() const { return backing_.empty() && reservations_ == 0; }

  double failure_rate = 0;
  std::uint64_t failures = 0;

  Address allocate_segment(int device, Bytes size) override;
  void free_segment(int device, Address base) override;
  Address allocate_pinned(int device, Bytes size) override;
  void free_pinned(int device, Address base) override;
  Address reserve(int device, Bytes size) override;
  void unreserve(int device, Address base, Bytes size) override;
  PageHandle create_page(int device, Bytes size) override;
  void release_page(int device, PageHandle page) override;
  void map(int device, Address address, Bytes size, PageHandle page) override;
  void grant(int device, Address address, Bytes size, std::span<const int> accessors) override;
  void unmap(int device, Address address, Bytes size, PageHandle page) override;

  // Time passes only in pause(), where the streams may get on as well.
  Nanos now() override { return now_; }
  void pause(Nanos duration) override;

 private:
  /// [from, to), of addresses or of physical bytes. Each page and segment has numbers of its own.
  struct Span {
    std::uint64_t from = 0;
    std::uint64_t to = 0;
    bool overlaps(const Span& other) const { return from < other.to && other.from < to; }
  };
  struct Backing {
    Bytes size = 0;
    std::uint64_t physical = 0;
    bool granted = false;
  };
  struct Memory {
    Span addresses;
    std::vector<Span> physical;
    bool shares_bytes_with(const std::vector<Span>& other) const;
  };
  struct Work {
    Memory memory;
    std::set<StreamId> ordered;
    Rig::Ticket finished;
  };
  struct Kept {
    int keeper = 0;
    Span addresses;
    bool reusable = false;
  };

  void before(Call call) override;
  Memory resolve(Address address, Bytes size) const;
  std::uint64_t new_physical(Bytes size);
  void expect_unused(Span addresses);

  Rig& rig_;
  std::mt19937 random_;
  Nanos now_{};
  std::uint64_t next_physical_ = 0;
  std::map<PageHandle, Span> pages_;
  std::map<Address, Backing> backing_;
  std::map<Address, Memory> live_;
  std::list<Work> work_;
  std::list<Kept> kept_;
  Bytes pinned_held_ = 0;
  int reservations_ = 0;
};

}  // namespace tally::test
