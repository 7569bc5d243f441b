// Keeps a map of what has been taken through another back end. A page that has been given a second
// address is shown at the newer one. Lock: none; it is for one thread.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "command/replay/metered_backend.h"
#include "traces/readers/holdings.h"

namespace tally {

class MappingBackend final : public MeteredBackend {
 public:
  using MeteredBackend::MeteredBackend;

  const Holdings& holdings() const { return holdings_; }
  /// What is taken from now on is put down to this stream and pool.
  void set_buyer(std::uint32_t stream, std::uint32_t pool) {
    buyer_ = {.stream = stream, .pool = pool};
  }

  Address allocate_segment(int device, Bytes size) override {
    const Address base = MeteredBackend::allocate_segment(device, size);
    holdings_.add(holding(device, base, size, 0));
    return base;
  }

  void free_segment(const WaitPass& pass, int device, Address base) override {
    MeteredBackend::free_segment(pass, device, base);
    holdings_.remove(Holding(*holdings_.first_in(static_cast<std::uint8_t>(device), base)));
  }

  // Host pages are no part of the map.
  PageHandle create_host_page(int device, Bytes size) override {
    return *host_pages_.insert(MeteredBackend::create_host_page(device, size)).first;
  }

  void release_page(int device, PageHandle page) override {
    MeteredBackend::release_page(device, page);
    host_pages_.erase(page);
  }

  void map(int device, Address address, Bytes size, PageHandle page) override {
    MeteredBackend::map(device, address, size, page);
    if (host_pages_.contains(page)) return;
    std::vector<Address>& addresses = pages_[page];
    if (!addresses.empty()) holdings_.remove(holding(device, addresses.back(), size, size));
    addresses.push_back(address);
    holdings_.add(holding(device, address, size, size));
  }

  void unmap(int device, Address address, Bytes size, PageHandle page) override {
    MeteredBackend::unmap(device, address, size, page);
    if (host_pages_.contains(page)) return;
    std::vector<Address>& addresses = pages_[page];
    const bool newest = addresses.back() == address;
    std::erase(addresses, address);
    holdings_.remove(holding(device, address, size, size));
    if (addresses.empty()) {
      pages_.erase(page);
    } else if (newest) {
      holdings_.add(holding(device, addresses.back(), size, size));
    }
  }

 private:
  Holding holding(int device, Address address, Bytes size, Bytes page) const {
    return {address, size, page, buyer_.stream, buyer_.pool, static_cast<std::uint8_t>(device)};
  }

  Holding buyer_;
  Holdings holdings_;
  std::map<PageHandle, std::vector<Address>> pages_;
  std::set<PageHandle> host_pages_;
};

}  // namespace tally
