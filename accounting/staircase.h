// Finds growth in one holder's own history, with no marks for a job's steps.
//
// For each earlier moment it keeps the least that the holder has had since. That can only rise with
// time, so it is a staircase. Memory that is given back takes its stairs with it, and leaves no
// trace of temporaries or of a holder that has been emptied. A leak leaves a stair for each
// iteration, right up to now. A cache that has filled leaves stairs that stop.
//
// Lock: the caller's.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/bytes.h"
#include "base/nanos.h"

namespace tally {

/// Steady growth that is still going on.
struct Climb {
  Bytes gained = 0;
  Bytes per_second = 0;
  /// The job did other work between the gains. If not, it may only be loading something.
  bool repeats = false;
};

class Staircase {
 public:
  /// `work` counts the job's allocations and frees. Unlike the time, it stands still in a pause.
  struct Moment {
    std::uint64_t work = 0;
    Nanos time{};
  };

  void add(Bytes size, Moment now, std::uint64_t blocks = 1);
  void remove(Bytes size) noexcept;
  Bytes bytes() const { return bytes_; }

  /// The longest climb with at least `least_turns` gains, or twice as many if it does not repeat.
  std::optional<Climb> climb(Moment now, std::uint64_t least_turns) const;

 private:
  /// Its counts include those of all the stairs below it.
  struct Stair {
    Moment since;
    Bytes bytes = 0;
    std::uint64_t blocks = 0;
    std::uint64_t rises = 0;
    std::uint64_t turns = 0;  // rises that came after other work
    std::uint64_t adds = 0;   // lasting or not
  };

  void thin(std::uint64_t now);
  bool is_steady(std::size_t first, std::uint64_t now) const;

  std::vector<Stair> stairs_{1};  // the first is the ground
  Bytes bytes_ = 0;
  std::uint64_t blocks_ = 0;
  std::uint64_t adds_ = 0;
  std::uint64_t last_add_ = 0;
  // A holder that has fallen so far before may do so again: it is only inside a long iteration.
  Stair highest_;
  Stair deepest_fall_;
};

}  // namespace tally
