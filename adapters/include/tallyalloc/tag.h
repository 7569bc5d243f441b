// A scope whose allocations are attributed to a name. C++11 or later.
#pragma once

#include <tallyalloc/tallyalloc.h>

#include <stdexcept>

namespace tally {

/// Nests inside the tags that this thread has open, Python's included.
class TagScope {
 public:
  /// Throws std::invalid_argument for a null or empty name.
  explicit TagScope(const char* name) {
    if (tally_push_tag(name) != TALLY_OK) throw std::invalid_argument(tally_last_error());
  }
  TagScope(const TagScope&) = delete;
  TagScope& operator=(const TagScope&) = delete;
  ~TagScope() { tally_pop_tag(); }
};

}  // namespace tally
