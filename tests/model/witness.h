// Stands between the allocator and a back end, and keeps its own account of what is mapped where,
// which blocks are live, and which work is unfinished. It shares no code with the allocator's.
// It fails the test when memory is handed out or taken away too early, and can make calls fail.
// Lock: its own, held across the back end's memory calls so that the account never lags behind.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "backends/sharing.h"
#include "command/replay/metered_backend.h"
#include "tests/support/rig.h"

namespace tally::test {

class Witness final : public MeteredBackend, private Sharing {
 public:
  /// Unlike a handle, never reused.
  using StreamId = int;
  static constexpr StreamId kNoStream = -1;

  /// A physical byte: the number of a page or segment, which is never reused, and an offset.
  using Physical = std::pair<std::uint64_t, Bytes>;

  /// What the allocator has of the back end.
  struct Holdings {
    Bytes addresses = 0;  ///< Of reservations and segments.
    std::uint64_t mappings = 0;
    std::uint64_t pages = 0;
    std::uint64_t events = 0;
    bool operator==(const Holdings&) const = default;
  };

  Witness(Rig& rig, std::uint32_t seed);

  /// `stream` is the one whose earlier work may still be on this memory.
  /// A block that is made `in_capture` may have what the same capture has freed.
  void block_given(Address address, Bytes size, StreamId stream, bool in_capture);
  void block_freed(Address address);
  /// Until `ticket` is done, this memory stays mapped and may go only to the streams in `ordered`.
  void work_queued(Address address, Bytes size, std::array<StreamId, 2> ordered,
                   Rig::Ticket ticket);
  void forget_finished_work();

  /// Until let_go(keeper), these addresses stay mapped, and go to no block unless `reusable`.
  void keep(std::int64_t keeper, Address address, Bytes size, bool reusable);
  void let_go(std::int64_t keeper);

  /// What lies behind these addresses: the first byte of each piece.
  std::vector<Physical> physical(Address address, Bytes size) const;
  bool any_mapped(Address address, Bytes size) const;
  /// Fails the test unless every live block, and all that is kept, has memory behind it.
  void expect_all_mapped() const;
  /// Not counting imports.
  Bytes held(Device device) const;
  Holdings holdings() const;

  std::atomic<Bytes> limit = kUnlimited;  ///< No device may grow past it.
  std::atomic<bool> failing = false;      ///< One call in a hundred fails.
  std::atomic<bool> stalling = false;     ///< Some memory calls sleep, to let other threads in.
  /// The job has asked for the pages of live blocks to change, and makes no other call meanwhile.
  std::atomic<bool> relocating = false;
  std::atomic<std::uint64_t> failures = 0;

  Address allocate_segment(int device, Bytes size) override;
  void free_segment(const WaitPass& pass, int device, Address base) override;
  Address allocate_pinned(int device, Bytes size) override;
  void free_pinned(const WaitPass& pass, int device, Address base) override;
  Address reserve(int device, Bytes size) override;
  void unreserve(int device, Address base, Bytes size) override;
  PageHandle create_page(int device, Bytes size) override;
  PageHandle create_host_page(int device, Bytes size) override;
  void release_page(int device, PageHandle page) override;
  void map(int device, Address address, Bytes size, PageHandle page) override;
  void grant(int device, Address address, Bytes size, std::span<const int> accessors) override;
  void unmap(int device, Address address, Bytes size, PageHandle page) override;
  Event create_event(int device) override;
  void destroy_event(int device, Event event) override;
  Sharing* sharing() override { return real_sharing_ != nullptr ? this : nullptr; }

  // Time passes only in sleep(), where the streams may get on as well.
  Nanos now() override { return Nanos(now_.load(std::memory_order_relaxed)); }
  void sleep(Nanos duration) override;

 private:
  using Guard = std::unique_lock<std::mutex>;

  /// The addresses [from, to).
  struct Span {
    Address from = 0;
    Address to = 0;
    bool overlaps(const Span& other) const { return from < other.to && other.from < to; }
  };
  struct Page {
    Bytes size = 0;
    std::uint64_t number = 0;
    bool uncounted = false;  // imported, or on the host
    std::vector<Address> addresses;
  };
  struct Mapping {
    Bytes size = 0;
    std::uint64_t number = 0;
    const Page* page = nullptr;  // null for a segment
    bool granted = false;
  };
  struct Work {
    Span addresses;
    std::array<StreamId, 2> ordered{};
    Rig::Ticket finished;
  };
  struct Kept {
    std::int64_t keeper = 0;
    Span addresses;
    bool reusable = false;
  };

  std::string export_segment(int device, Address base) override;
  Address open_segment(int device, std::string_view handle) override;
  void close_segment(const WaitPass& pass, int device, Address base) override;
  Descriptor export_page(int device, PageHandle page) override;
  PageHandle import_page(int device, const Descriptor& file) override;

  void before(Call call) override;
  bool one_in(std::uint64_t count);
  Guard enter();
  template <typename Visit>
  void for_each_piece(Span addresses, Visit visit) const;
  bool any_live(Span addresses) const;
  void expect_reusable(Span addresses, StreamId stream) const;
  void expect_unused(Span addresses) const;
  void gain(Device device, Bytes size);
  Address add_segment(Device device, Address base, Bytes size);
  void remove_segment(Device device, Address base);

  Rig& rig_;
  Sharing* const real_sharing_;
  std::atomic<std::uint64_t> dice_;
  std::atomic<Nanos::rep> now_ = 0;
  std::atomic<std::uint64_t> events_ = 0;

  mutable std::mutex mutex_;
  std::uint64_t last_number_ = 0;
  std::map<PageHandle, Page> pages_;
  std::map<int, Page> exported_;  // by descriptor
  std::map<Address, Mapping> mappings_;
  std::map<Address, Address> live_;  // a block's start, to its end
  std::vector<Work> work_;
  std::vector<Kept> kept_;
  std::map<Address, Bytes> host_copies_;
  std::map<Device, Bytes> held_;
  Bytes addresses_ = 0;
};

}  // namespace tally::test
