// Whether a device's requests are served from pages or from segments, and why.
#pragma once

#include <string>

#include "allocator/streams/stream_directory.h"
#include "backends/backend.h"

namespace tally {

struct ModeChoice {
  Paging paging;  ///< A granularity of 0 means segments.
  std::string reason;
  StreamDirectory* streams = nullptr;  ///< Those of the framework, if there is one.

  bool pages() const { return paging.granularity > 0; }
  std::string text() const { return (pages() ? "pages: " : "segments: ") + reason; }
};

}  // namespace tally
