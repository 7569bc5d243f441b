// Keeps this process's board (see board.h). The figures are refreshed by the allocator as it works,
// and by a thread twice a second. A forked child has no board until it opens a device of its own.
// Lock: its own, which comes after the allocator's mutex and before the ledger's.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "allocator/allocator.h"
#include "process/watch/board.h"

namespace tally {

class Publisher {
 public:
  /// Makes the board, if this is the first device. A failure is told to the user, once.
  void add(Allocator& allocator, std::uint64_t instance, Device device);
  /// Its rows keep their last figures, for the closing lines.
  void remove(Allocator& allocator);
  /// Whether a launcher will print the closing lines and explain a failure.
  bool has_launcher();
  void set_failure_trace(std::string_view path);
  /// The process is ending.
  void finish();

 private:
  void make_board() TALLY_REQUIRES(mutex_);
  void add_row(Allocator& allocator, std::uint64_t instance, Device device) TALLY_REQUIRES(mutex_);
  std::optional<Nanos> refresh();
  void answer(Nanos now) TALLY_REQUIRES(mutex_);

  Mutex mutex_;
  Board* board_ TALLY_GUARDED_BY(mutex_) = nullptr;
  std::map<Board::Row*, Allocator*> owners_
      TALLY_GUARDED_BY(mutex_);  // of the rows that have not ended
  std::filesystem::path path_ TALLY_GUARDED_BY(mutex_);
  bool has_launcher_ TALLY_GUARDED_BY(mutex_) = false;
  bool failed_ TALLY_GUARDED_BY(mutex_) = false;
  Nanos next_second_ TALLY_GUARDED_BY(mutex_){};
  Nanos next_walk_ TALLY_GUARDED_BY(mutex_){};
  Timer timer_{[this] { return refresh(); }};
  ForkGuard::Entry in_child_{[this]() TALLY_NO_LOCK_ANALYSIS {
    board_ = nullptr;
    owners_.clear();
    has_launcher_ = failed_ = false;
  }};
};

}  // namespace tally
