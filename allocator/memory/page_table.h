// Which physical page is behind which address, and the driver calls that change that.
// Invariant: a page is held until its last mapping is gone and the driver has taken it back.
// Lock: the mapping lock. The device lock is not needed, and is not held while mapping.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "allocator/heap/range.h"
#include "allocator/memory/address_map.h"
#include "backends/backend.h"

namespace tally {

class PageTable {
 public:
  struct Page {
    PageHandle handle{};
    Bytes size = 0;
    std::uint64_t serial = 0;  ///< Unlike the handle, never that of another page.
    int mappings = 0;          ///< With one more while it is parked.
    bool on_host = false;
    bool paused = false;  ///< It is about to be unmapped, so no other process may be given it.
  };

  PageTable(Backend& backend, int device)
      : backend_(backend), device_(device), accessors_{device} {}

  /// Visits (address, page) for each mapping that starts in [from, to), until `visit` says false.
  template <typename Visit>
  void for_each(Address from, Address to, Visit visit) const {
    mappings_.for_each(from, to, [&](const auto& it) TALLY_NO_LOCK_ANALYSIS {
      return visit(it.address, *it.value);
    });
  }

  /// The addresses of the mapping that holds `address`. If there is none, an empty span there.
  Span span_at(Address address) const {
    const auto* const it = mappings_.last_in(0, address + 1);
    const bool holds = it != nullptr && address - it->address < it->value->size;
    return holds ? Span{it->address, it->address + it->value->size} : Span{address, address};
  }
  /// `span` without the pages that reach out of it.
  Span whole_pages_in(Span span) const {
    const Span first = span_at(span.from);
    if (first.from < span.from) span.from = std::min(first.to, span.to);
    return {span.from, std::max(span_at(span.to).from, span.from)};
  }
  /// The page that is mapped from `start` on, or null.
  const Page* find(Address start) const {
    const auto* const mapping = mappings_.last_in(start, start + 1);
    return mapping != nullptr ? &*mapping->value : nullptr;
  }
  void set_paused(Address start, bool paused) {
    mappings_.last_in(start, start + 1)->value->paused = paused;
  }
  /// Of the device's memory.
  Bytes held() const { return held_; }
  Bytes held_on_host() const { return held_on_host_; }
  /// What unmapping one page has lately taken.
  Nanos unmap_time() const { return unmap_time_; }
  bool has_unmapped() const { return !unmapped_.empty(); }

  // These throw if the driver fails, and then have mapped or unmapped nothing.
  void map_new(Address address, Bytes size, bool on_host = false) TALLY_EXCLUDES(device_lock);
  /// Takes over the page that `make` gives, also if it throws afterwards.
  void map_made(Address address, Bytes size, const std::function<PageHandle()>& make,
                bool on_host = false);
  /// Gives the page at `from` a second address.
  void map_again(Address address, Address from) TALLY_EXCLUDES(device_lock);

  /// Removes the mappings in [from, to), last to first, for as long as the driver agrees. Gives the
  /// end of those that are left, or `from`.
  Address unmap_all(Address from, Address to) noexcept TALLY_EXCLUDES(device_lock);

  /// The same, but throws unless they all go.
  void unmap_or_throw(Address from, Address to) TALLY_EXCLUDES(device_lock);

  /// Like unmap_or_throw(), but the pages stay held, with their contents, until one of the next
  /// two.
  void park(Address from, Address to) TALLY_EXCLUDES(device_lock);
  /// Maps them where they were. If it throws, it can be repeated.
  void unpark() TALLY_EXCLUDES(device_lock);
  void drop_parked() noexcept;

  /// Opens new mappings to the device and its peers.
  void grant(Address address, Bytes size) TALLY_EXCLUDES(device_lock) {
    backend_.grant(device_, address, size, accessors_);
  }
  /// Opens all mappings, present and future, to another device.
  void add_accessor(int device) TALLY_EXCLUDES(device_lock);

  /// Gives back the pages that have no mapping. One that the driver refuses waits for the next
  /// call.
  void release_unmapped() TALLY_EXCLUDES(device_lock);

 private:
  using Pages = std::list<Page>;

  void map(Address address, Pages::iterator page);

  Backend& backend_;
  const int device_;
  std::vector<int> accessors_;
  Pages mapped_;
  Pages unmapped_;  // still held
  AddressMap<Pages::iterator> mappings_;
  std::vector<std::pair<Address, Pages::iterator>> parked_;
  Bytes held_ = 0;
  Bytes held_on_host_ = 0;
  Nanos unmap_time_{};
  std::uint64_t pages_ever_ = 0;
};

}  // namespace tally
