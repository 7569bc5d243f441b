// IPC handles for segments, and file descriptors for pages.
#pragma once

#include "backends/hip/runtime.h"
#include "backends/sharing.h"

namespace tally::hip {

class HipSharing final : public Sharing {
 public:
  explicit HipSharing(Runtime& runtime) : runtime_(runtime) {}

  std::string export_segment(int device, Address base) override;
  Address open_segment(int device, std::string_view handle) override;
  void close_segment(const WaitPass& pass, int device, Address base) override;
  Descriptor export_page(int device, PageHandle page) override;
  PageHandle import_page(int device, const Descriptor& file) override;

 private:
  Runtime& runtime_;
};

}  // namespace tally::hip
