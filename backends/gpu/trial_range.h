// Addresses and pages with which a back end finds out whether its virtual memory works. Whatever is
// left of them at the end is given back.
#pragma once

#include <map>

#include "backends/backend.h"

namespace tally::gpu {

class TrialRange {
 public:
  TrialRange(Backend& backend, int device, Bytes size);
  TrialRange(const TrialRange&) = delete;
  TrialRange& operator=(const TrialRange&) = delete;
  ~TrialRange();

  PageHandle create(Bytes size, PageHandle (Backend::*make)(int, Bytes) = &Backend::create_page);
  void release(PageHandle page);
  /// Also grants the mapping to the device.
  Address map(Bytes offset, PageHandle page);
  void unmap(Address address);

 private:
  Backend& backend_;
  const int device_;
  const Bytes size_;
  const Address base_;
  std::map<PageHandle, Bytes> pages_;
  std::map<Address, PageHandle> mappings_;
};

}  // namespace tally::gpu
