// What a back end adds so that processes can share its memory. The rules of backend.h apply.
#pragma once

#include <string>
#include <string_view>

#include "backends/backend.h"
#include "base/descriptor.h"

namespace tally {

class Sharing {
 public:
  Sharing() = default;
  Sharing(const Sharing&) = delete;
  Sharing& operator=(const Sharing&) = delete;
  virtual ~Sharing() = default;

  /// The vendor's handle, which is the same for as long as the segment lives.
  virtual std::string export_segment(int device, Address base) = 0;
  virtual Address open_segment(int device, std::string_view handle) = 0;
  /// Protects no work, as with freeing a segment.
  virtual void close_segment(const WaitPass& pass, int device, Address base) = 0;

  virtual Descriptor export_page(int device, PageHandle page) = 0;
  /// The page is then mapped and released like any other, and outlives the descriptor.
  virtual PageHandle import_page(int device, const Descriptor& file) = 0;
};

}  // namespace tally
