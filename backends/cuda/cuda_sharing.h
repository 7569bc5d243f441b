// Legacy IPC for segments, and file descriptors for pages.
#pragma once

#include "backends/cuda/driver.h"
#include "backends/sharing.h"

namespace tally::cuda {

class CudaSharing final : public Sharing {
 public:
  explicit CudaSharing(Driver& driver) : driver_(driver) {}

  std::string export_segment(int device, Address base) override;
  Address open_segment(int device, std::string_view handle) override;
  void close_segment(const WaitPass& pass, int device, Address base) override;
  Descriptor export_page(int device, PageHandle page) override;
  PageHandle import_page(int device, const Descriptor& file) override;

 private:
  Driver& driver_;
};

}  // namespace tally::cuda
