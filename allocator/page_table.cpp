#include "allocator/page_table.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace tally {

void PageTable::map_new(Address address, Bytes size) {
  Pages created(1);
  created.front() = {backend_.create_page(device_, size), size};
  map_first(address, std::move(created));
}

void PageTable::map_adopted(Address address, PageHandle handle, Bytes size) {
  map_first(address, {{handle, size}});
}

void PageTable::map_first(Address address, Pages page) {
  page.front().serial = ++pages_ever_;
  held_ += page.front().size;
  strays_.splice(strays_.begin(), page);
  map(address, strays_.begin());
}

void PageTable::map_again(Address address, Address from) {
  map(address, mappings_.find(from)->second);
}

void PageTable::map(Address address, Pages::iterator page) {
  mappings_.emplace(address, page);
  absl::Cleanup undo = [&] { mappings_.erase(address); };
  backend_.map(device_, address, page->size, page->handle);
  std::move(undo).Cancel();
  if (page->mappings++ == 0) mapped_.splice(mapped_.begin(), strays_, page);
}

void PageTable::unmap(Address address) {
  const auto mapping = mappings_.find(address);
  const Pages::iterator page = mapping->second;
  backend_.unmap(device_, address, page->size, page->handle);
  mappings_.erase(mapping);
  if (--page->mappings == 0) strays_.splice(strays_.begin(), mapped_, page);
}

void PageTable::add_accessor(int device) {
  if (std::ranges::count(accessors_, device) > 0) return;
  std::vector<int> wider = accessors_;
  wider.push_back(device);
  for (const auto& [address, page] : mappings_) backend_.grant(device_, address, page->size, wider);
  accessors_ = std::move(wider);
}

void PageTable::release_strays() {
  strays_.remove_if([this](const Page& page) {
    const bool released = attempt([&] { backend_.release_page(device_, page.handle); });
    if (released) held_ -= page.size;
    return released;
  });
}

}  // namespace tally
