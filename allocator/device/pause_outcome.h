// What a pause has found on its devices, and the warning if it took less than the caller will
// expect.
#pragma once

#include <map>
#include <string>

#include "allocator/memory/pause_plan.h"
#include "allocator/memory/tuning.h"

namespace tally {

class PauseOutcome {
 public:
  explicit PauseOutcome(const PauseTarget& target) : target_(target) {}

  /// Comes before the plan is carried out. Lock: the device lock.
  void add(Device device, const ModeChoice& mode, Heap& heap, const PausePlan& plan);
  void count_moved(Bytes live) { moved_ += live; }

  /// Contents have been kept of a GPU whose memory is the host's.
  void note_integrated(Device device);
  Paused result() const;

 private:
  /// The bytes of one name.
  struct Found {
    Bytes taken = 0;
    Bytes paused_before = 0;
    Bytes overflowed = 0;
    Bytes in_segments = 0;
    Bytes elsewhere = 0;  // have a tag of this name, but are in another region or in none
  };

  void add_namesake(const Range& block);
  static std::string why_nothing(const Found& found, std::string_view what,
                                 std::string_view if_empty);

  const PauseTarget& target_;
  Bytes moved_ = 0;
  Bytes in_pages_ = 0;  // that go
  std::map<Region, Found> regions_;
  Found others_;  // of the objects, or of all memory
  std::vector<std::string> on_devices_;
};

}  // namespace tally
