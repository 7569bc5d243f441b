#include "backends/gpu/trial_range.h"

namespace tally::gpu {

TrialRange::TrialRange(Backend& backend, int device, Bytes size)
    : backend_(backend), device_(device), size_(size), base_(backend.reserve(device, size)) {}

TrialRange::~TrialRange() {
  for (const auto& it : mappings_) {
    attempt([&] { backend_.unmap(device_, it.first, pages_.at(it.second), it.second); });
  }
  for (const auto& it : pages_) attempt([&] { backend_.release_page(device_, it.first); });
  attempt([&] { backend_.unreserve(device_, base_, size_); });
}

PageHandle TrialRange::create(Bytes size) {
  return pages_.emplace(backend_.create_page(device_, size), size).first->first;
}

void TrialRange::release(PageHandle page) {
  backend_.release_page(device_, page);
  pages_.erase(page);
}

Address TrialRange::map(Bytes offset, PageHandle page) {
  const Address address = base_ + offset;
  backend_.map(device_, address, pages_.at(page), page);
  mappings_.emplace(address, page);
  backend_.grant(device_, address, pages_.at(page), {&device_, 1});
  return address;
}

void TrialRange::unmap(Address address) {
  const PageHandle page = mappings_.at(address);
  backend_.unmap(device_, address, pages_.at(page), page);
  mappings_.erase(address);
}

}  // namespace tally::gpu
