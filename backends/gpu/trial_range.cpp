#include "backends/gpu/trial_range.h"

#include "base/attempt.h"

namespace tally::gpu {

TrialRange::TrialRange(Backend& backend, int device, Bytes size)
    : backend_(backend), device_(device), size_(size), base_(backend.reserve(device, size)) {}

// Nobody else knows of these, so a step that fails gets a second try.
TrialRange::~TrialRange() {
  const auto insist = [](auto step) { return attempt(step) || attempt(step); };
  for (const auto& it : mappings_) {
    insist([&] { backend_.unmap(device_, it.first, pages_.at(it.second), it.second); });
  }
  for (const auto& it : pages_) insist([&] { backend_.release_page(device_, it.first); });
  insist([&] { backend_.unreserve(device_, base_, size_); });
}

// In these two the entry is made first, so that nothing can fail once the driver has acted.
PageHandle TrialRange::create(Bytes size, PageHandle (Backend::*make)(int, Bytes)) {
  auto entry = decltype(pages_){{PageHandle{}, size}}.extract(PageHandle{});
  entry.key() = (backend_.*make)(device_, size);
  return pages_.insert(std::move(entry)).position->first;
}

void TrialRange::release(PageHandle page) {
  backend_.release_page(device_, page);
  pages_.erase(page);
}

Address TrialRange::map(Bytes offset, PageHandle page) {
  const Address address = base_ + offset;
  decltype(mappings_) entry{{address, page}};
  backend_.map(device_, address, pages_.at(page), page);
  mappings_.merge(entry);
  backend_.grant(device_, address, pages_.at(page), {&device_, 1});
  return address;
}

void TrialRange::unmap(Address address) {
  const PageHandle page = mappings_.at(address);
  backend_.unmap(device_, address, pages_.at(page), page);
  mappings_.erase(address);
}

}  // namespace tally::gpu
