// Where a user's boards are: in one folder that only that user can enter, and for the processes
// under a `tallyalloc run` in a folder of that run's inside it.
//
// A process has a lock on its board, and a launcher on its folder. The kernel drops those when they
// die. Whoever looks at the boards removes those that neither is left for.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "base/text.h"
#include "process/watch/board.h"

namespace tally {

struct BoardCopy {
  std::filesystem::path path;
  bool alive = false;
  std::unique_ptr<Board> board = std::make_unique<Board>();

  Role role() const {
    return {board->pid, std::string(board->host.get()), std::string(board->rank.get()),
            board->is_worker != 0};
  }
  std::span<const Board::Row> rows() const {
    return std::span(board->rows).first(board->row_count);
  }
  std::vector<Board::Row> live_rows() const {
    std::vector<Board::Row> live(rows().begin(), rows().end());
    std::erase_if(live, [](const Board::Row& it) { return it.ended != 0; });
    return live;
  }
};

inline Device device_of(const Board::Row& row) {
  return {static_cast<DeviceType>(row.type), row.index};
}

/// Such as "cuda:0", or "cuda:0 #2" for an allocator other than the process-wide one.
inline std::string label_of(const Board::Row& row) {
  return concat(to_string(device_of(row)), row.instance > 0 ? concat(" #", row.instance) : "");
}

/// /dev/shm/tallyalloc-UID, unless `parent` is another. Makes it, and throws if it is not private.
std::filesystem::path board_folder(const std::filesystem::path& parent = "/dev/shm");

/// The boards of the live processes, in order of rank.
std::vector<BoardCopy> live_boards(const std::filesystem::path& folder);

/// Has the process find its holders. It has done so once `answered` is what this gives.
std::uint64_t ask_for_holders(const BoardCopy& copy);

/// The folder of one `tallyalloc run`, in which the boards of dead processes stay until it ends.
class RunFolder {
 public:
  RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// For TALLYALLOC_REPORT.
  std::string name() const { return path_.filename(); }
  std::vector<BoardCopy> boards() const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace tally
