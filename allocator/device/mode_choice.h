// Whether a device's requests are served from pages or from segments, and why.
#pragma once

#include <string>

#include "backends/backend.h"

namespace tally {

struct ModeChoice {
  Paging paging;  ///< A granularity of 0 means segments.
  std::string reason;

  bool pages() const { return paging.granularity > 0; }
  std::string text() const { return (pages() ? "pages: " : "segments: ") + reason; }
};

}  // namespace tally
