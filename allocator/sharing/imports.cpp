#include "allocator/sharing/imports.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <vector>

#include "allocator/heap/free_index.h"
#include "allocator/sharing/exports.h"
#include "base/attempt.h"

namespace tally {

// The lock is not held around `make`, which may wait minutes for another process. If two threads
// open one key at once, both make a mapping, and the later one is closed again.
template <typename Make>
Address Imports::open(const std::string& key, Make make) {
  const MutexLock lock(mutex_);
  auto entry = mappings_.find(key);
  if (entry == mappings_.end()) {
    // Made first, so that no lack of host memory can lose what the driver has given.
    auto made = decltype(mappings_){{key, {}}}.extract(key);
    const absl::Cleanup close_if_unwanted = [&]() TALLY_REQUIRES(mutex_) {
      if (made.empty() || made.mapped().base == 0) return;
      leftovers_.insert(std::move(made));
      close_leftovers();
    };
    {
      const MutexUnlock making(mutex_);
      make(made.mapped());
    }
    entry = mappings_.find(key);
    if (entry == mappings_.end()) entry = mappings_.insert(std::move(made)).position;
  }
  ++entry->second.users;
  entry->second.last_opened = ++openings_;
  return entry->second.base;
}

Address Imports::open_segment(const std::string& key, std::string_view handle) {
  Sharing& sharing = sharing_of(driver_);
  // Not every driver lets a process open one handle twice, and opening waits for no other process.
  const MutexLock one_at_a_time(segment_mutex_);
  return open(key, [&](Mapping& it) { it.base = sharing.open_segment(device_, handle); });
}

Address Imports::open_pages(const std::string& key, Bytes size, const PageSupply& supply) {
  Sharing& sharing = sharing_of(driver_);
  if (size == 0 || size > kLargestBlock) {
    throw Error(Errc::kInvalidArgument, "no shared block has ", size, " bytes");
  }
  return open(key, [&](Mapping& mapping) {
    mapping = {driver_.backend.reserve(device_, size), size};
    Bytes filled = 0;
    supply([&](const PageFile& page) {
      if (page.size == 0) {
        mapping.lease = hold_lease(page.file);
        return;
      }
      if (page.size > size - filled) throw Error(Errc::kInvalidArgument, "too many shared pages");
      const MutexLock lock(mutex_);
      table_.map_made(mapping.base + filled, page.size,
                      [&] { return sharing.import_page(device_, page.file); });
      filled += page.size;
    });
    if (filled < size) throw Error(Errc::kInvalidArgument, "too few shared pages");
    const MutexLock lock(mutex_);
    table_.grant(mapping.base, size);
  });
}

void Imports::remove_user(const std::string& key) {
  if (driver_.forked()) return;
  {
    const MutexLock lock(mutex_);
    const auto found = mappings_.find(key);
    if (found == mappings_.end() || found->second.users == 0) {
      throw Error(Errc::kInvalidArgument, "that shared memory is not open");
    }
    --found->second.users;
  }
  // What a failure leaves open is closed at the next release.
  attempt([this] { close_unused(); });
}

void Imports::close_unused() {
  const MutexLock lock(mutex_);
  // Only what is unused already: work queued during the wait is not covered by it.
  std::vector<std::uint64_t> unused;
  for (const auto& [key, mapping] : mappings_) {
    if (mapping.users == 0) unused.push_back(mapping.last_opened);
  }
  bool waited = false;
  if (!unused.empty()) {
    const MutexUnlock waiting(mutex_);
    attempt([&] { waited = driver_.gate().wait_for_device(driver_.backend, device_); });
  }
  if (waited) {
    for (auto next = mappings_.begin(); next != mappings_.end();) {
      const auto entry = next++;
      if (std::ranges::count(unused, entry->second.last_opened) > 0) {
        leftovers_.insert(mappings_.extract(entry));
      }
    }
  }
  close_leftovers();
}

void Imports::close_leftovers() {
  if (leftovers_.empty() && !table_.has_unmapped()) return;
  const std::optional<WaitPass> pass = driver_.gate().to_wait(driver_.backend, device_);
  if (!pass) return;
  std::erase_if(leftovers_, [&](const auto& it) {
    return attempt([&]() TALLY_REQUIRES(mutex_) { close(*pass, it.second); });
  });
  table_.release_unmapped();
}

void Imports::close(const WaitPass& pass, const Mapping& mapping) {
  if (mapping.reserved == 0) {
    sharing_of(driver_).close_segment(pass, device_, mapping.base);
    return;
  }
  table_.unmap_or_throw(mapping.base, mapping.base + mapping.reserved);
  driver_.backend.unreserve(device_, mapping.base, mapping.reserved);
}

void Imports::open_to(int accessor) {
  const MutexLock lock(mutex_);
  table_.add_accessor(accessor);
}

}  // namespace tally
