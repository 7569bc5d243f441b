#include "allocator/memory/page_table.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "base/attempt.h"

namespace tally {

void PageTable::map_new(Address address, Bytes size, bool on_host) {
  const auto create = on_host ? &Backend::create_host_page : &Backend::create_page;
  map_made(address, size, [&] { return (backend_.*create)(device_, size); }, on_host);
}

void PageTable::map_made(Address address, Bytes size, const std::function<PageHandle()>& make,
                         bool on_host) {
  Pages page(1);
  page.front() = {make(), size, ++pages_ever_, 0, on_host};
  (on_host ? held_on_host_ : held_) += size;
  unmapped_.splice(unmapped_.begin(), page);
  map(address, unmapped_.begin());
}

void PageTable::map_again(Address address, Address from) {
  map(address, mappings_.last_in(from, from + 1)->value);
}

void PageTable::map(Address address, Pages::iterator page) {
  mappings_.insert(address, page);
  absl::Cleanup undo = [&] { mappings_.erase(address); };
  backend_.map(device_, address, page->size, page->handle);
  std::move(undo).Cancel();
  if (page->mappings++ == 0) mapped_.splice(mapped_.begin(), unmapped_, page);
}

Address PageTable::unmap_all(Address from, Address to) noexcept {
  const Nanos start = backend_.stopwatch();
  int unmapped = 0;
  while (const auto* const mapping = mappings_.last_in(from, to)) {
    const Address address = mapping->address;
    const Pages::iterator page = mapping->value;
    if (!attempt([&] { backend_.unmap(device_, address, page->size, page->handle); })) {
      return address + page->size;
    }
    mappings_.erase(address);
    to = address;
    if (--page->mappings == 0) unmapped_.splice(unmapped_.begin(), mapped_, page);
    ++unmapped;
  }
  if (unmapped > 0) unmap_time_ += ((backend_.stopwatch() - start) / unmapped - unmap_time_) / 4;
  return from;
}

void PageTable::unmap_or_throw(Address from, Address to) {
  if (unmap_all(from, to) != from) throw Error(Errc::kDriver, "the driver would not unmap a page");
}

void PageTable::park(Address from, Address to) {
  mappings_.for_each(from, to, [this](const auto& it) {
    ++parked_.emplace_back(it.address, it.value).second->mappings;
    return true;
  });
  unmap_or_throw(from, to);
}

void PageTable::unpark() {
  for (; !parked_.empty(); parked_.pop_back()) {
    const auto [address, page] = parked_.back();
    if (find(address) == nullptr) map(address, page);
    grant(address, page->size);
    --page->mappings;
  }
}

void PageTable::drop_parked() noexcept {
  for (const auto& [address, page] : parked_) {
    if (--page->mappings == 0) unmapped_.splice(unmapped_.begin(), mapped_, page);
  }
  parked_.clear();
}

void PageTable::add_accessor(int device) {
  if (std::ranges::count(accessors_, device) > 0) return;
  std::vector<int> wider = accessors_;
  wider.push_back(device);
  for_each(0, UINTPTR_MAX, [&](Address address, const Page& page) {
    backend_.grant(device_, address, page.size, wider);
    return true;
  });
  accessors_ = std::move(wider);
}

void PageTable::release_unmapped() {
  unmapped_.remove_if([this](const Page& page) {
    const bool released = attempt([&] { backend_.release_page(device_, page.handle); });
    if (released) (page.on_host ? held_on_host_ : held_) -= page.size;
    return released;
  });
}

}  // namespace tally
