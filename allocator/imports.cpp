#include "allocator/imports.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <vector>

#include "allocator/exports.h"
#include "allocator/unlocked.h"

namespace tally {

template <typename Make>
Address Imports::open(const std::string& key, Make make) {
  const Lock lock(mutex_);
  const auto [entry, added] = mappings_.try_emplace(key);
  if (added) {
    absl::Cleanup undo = [&] { mappings_.erase(key); };
    entry->second = make();
    std::move(undo).Cancel();
  }
  ++entry->second.users;
  entry->second.last_opened = ++openings_;
  return entry->second.base;
}

Address Imports::open_segment(const std::string& key, std::string_view handle) {
  Sharing& sharing = sharing_of(backend_, device_);
  return open(key, [&] { return Mapping{sharing.open_segment(device_.index, handle)}; });
}

Address Imports::open_pages(const std::string& key, Bytes size, const PageSupply& supply) {
  Sharing& sharing = sharing_of(backend_, device_);
  return open(key, [&] {
    const Mapping mapping{backend_.reserve(device_.index, size), size};
    absl::Cleanup undo = [&] { attempt([&] { close(mapping); }); };
    Bytes filled = 0;
    supply([&](const PageFile& page) {
      if (page.size > size - filled) throw Error(Errc::kInvalidArgument, "too many shared pages");
      table_.map_adopted(mapping.base + filled, sharing.import_page(device_.index, page.file),
                         page.size);
      filled += page.size;
    });
    table_.grant(mapping.base, size);
    std::move(undo).Cancel();
    return mapping;
  });
}

void Imports::remove_user(const std::string& key) {
  const Lock lock(mutex_);
  --mappings_.at(key).users;
}

void Imports::close_unused() {
  Lock lock(mutex_);
  // Only what is unused already: work queued during the wait is not covered by it.
  std::vector<std::uint64_t> unused;
  for (const auto& [key, mapping] : mappings_) {
    if (mapping.users == 0) unused.push_back(mapping.last_opened);
  }
  const auto wait = [&] {
    const Unlocked waiting(lock);
    sharing_of(backend_, device_).synchronize(device_.index);
  };
  if (unused.empty() || !attempt(wait)) return;
  std::erase_if(mappings_, [&](const auto& entry) {
    return std::ranges::count(unused, entry.second.last_opened) > 0 &&
           attempt([&] { close(entry.second); });
  });
}

void Imports::close(const Mapping& mapping) {
  if (mapping.reserved == 0) {
    sharing_of(backend_, device_).close_segment(device_.index, mapping.base);
    return;
  }
  const absl::Cleanup release = [this] { table_.release_strays(); };
  std::vector<Address> pages;
  table_.for_each(mapping.base, mapping.base + mapping.reserved,
                  [&](Address at, const PageTable::Page& /*page*/) {
                    pages.push_back(at);
                    return true;
                  });
  for (const Address page : pages) table_.unmap(page);
  backend_.unreserve(device_.index, mapping.base, mapping.reserved);
}

void Imports::open_to(int accessor) {
  const Lock lock(mutex_);
  table_.add_accessor(accessor);
}

}  // namespace tally
