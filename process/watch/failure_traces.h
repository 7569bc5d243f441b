// Keeps the latest events, and after an out-of-memory error saves them as a trace: the blocks that
// were live before those events, the events, what has been growing, and the failed request.
//
// An allocator has one such file, for its latest error. The first is saved at once. Later ones wait
// in memory for a timer or the end of the process, so a job that catches many pays little. Lock:
// its own, which is not held around a call to the allocator.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>

#include "accounting/event_reader.h"
#include "allocator/allocator.h"
#include "process/keeper.h"
#include "traces/history.h"

namespace tally {

/// Null removes it.
void set_keeper_finder(KeeperFinder find);

class FailureTraces {
 public:
  /// `on_saved` is given the file's path.
  FailureTraces(Allocator& allocator, std::uint64_t instance, const std::string& folder,
                std::function<void(std::string_view)> on_saved);

  void note(const Request& request, const Shortage& shortage);
  /// Saves what is waiting. Gives the file's path, or nothing if there is none or it has been
  /// given.
  std::string take_path();

 private:
  using Keepers = std::map<std::pair<Tag, Site>, Keeper>;

  struct Failure {
    Shortage shortage;
    MemoryEvent request;
    bool pages = false;
    EventReader::Contents recent;
    std::vector<SegmentView> segments;  // after the last of those events
    std::vector<Growing> growth;
    Keepers keepers;
    std::chrono::system_clock::time_point time = std::chrono::system_clock::now();
  };

  Keepers find_keepers(const Failure& failure) TALLY_EXCLUDES(mutex_);
  static void add_notes(const Failure& failure, HistoryWriter& writer);
  static std::string text_of(const Failure& failure);
  void save() TALLY_REQUIRES(mutex_);

  Allocator& allocator_;
  const std::uint64_t instance_;
  const std::filesystem::path folder_;
  const std::function<void(std::string_view)> on_saved_;
  const EventReader reader_;
  Mutex mutex_;
  std::optional<Failure> waiting_ TALLY_GUARDED_BY(mutex_);
  std::string path_ TALLY_GUARDED_BY(mutex_);
  Keepers keepers_ TALLY_GUARDED_BY(mutex_);  // from the latest search
  int searches_ TALLY_GUARDED_BY(mutex_) = 0;
  std::chrono::steady_clock::time_point next_search_ TALLY_GUARDED_BY(mutex_);
  bool any_noted_ TALLY_GUARDED_BY(mutex_) = false;
  bool failed_ TALLY_GUARDED_BY(mutex_) = false;
  Timer timer_;
  ForkGuard::Entry in_child_{[this]() TALLY_NO_LOCK_ANALYSIS {
    waiting_.reset();
    path_.clear();
    any_noted_ = false;
  }};
};

}  // namespace tally
