// Reserved bytes over the events of a trace.
#pragma once

#include <utility>
#include <vector>

#include "base/bytes.h"

namespace tally {

struct History {
  struct Change {
    std::size_t played = 0;  ///< From when this many events had been played.
    Bytes reserved = 0;
  };

  void note(std::size_t played, Bytes live, Bytes reserved) {
    if (reserved != (changes.empty() ? 0 : changes.back().reserved)) {
      changes.push_back({played, reserved});
    }
    if (std::pair(reserved, live) > std::pair(peak.reserved, peak.live)) {
      peak = {played, live, reserved};
    }
  }

  std::vector<Change> changes;
  /// Of the moments at which the most was reserved, the first with the most live.
  struct Peak {
    std::size_t played = 0;
    Bytes live = 0;
    Bytes reserved = 0;
  } peak;
};

/// Reads a history from start to end.
class HistoryCursor {
 public:
  explicit HistoryCursor(const History& history) : changes_(history.changes) {}

  /// `played` does not fall from one call to the next.
  Bytes reserved_after(std::size_t played) {
    while (next_ < changes_.size() && changes_[next_].played <= played) ++next_;
    return next_ == 0 ? 0 : changes_[next_ - 1].reserved;
  }

 private:
  const std::vector<History::Change>& changes_;
  std::size_t next_ = 0;
};

}  // namespace tally
