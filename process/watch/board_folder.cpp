#include "process/watch/board_folder.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <system_error>
#include <tuple>

#include "base/attempt.h"
#include "base/error.h"
#include "base/text.h"

namespace tally {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_on(const fs::path& path) {
  throw std::system_error(errno, std::generic_category(), printable(path.native()));
}

bool is_locked(const Descriptor& file) {
  return flock(file.number(), LOCK_SH | LOCK_NB) != 0;
}

/// Its maker may not have locked it yet.
bool is_new(const Descriptor& file) {
  struct stat status{};
  return fstat(file.number(), &status) == 0 && std::time(nullptr) - status.st_mtime < 10;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code gone;
  std::vector<fs::path> paths;
  for (fs::directory_iterator it(folder, gone); it != fs::directory_iterator();
       it.increment(gone)) {
    paths.push_back(it->path());
  }
  return paths;
}

bool read_board(const Descriptor& file, Board& board) {
  const auto size =
      static_cast<std::size_t>(std::max<ssize_t>(pread(file.number(), &board, sizeof board, 0), 0));
  if (size < Board::size_with(0) || board.magic != Board::kMagic) return false;
  board.row_count =
      std::min<std::uint64_t>(board.row_count, (size - Board::size_with(0)) / sizeof(Board::Row));
  return std::all_of(board.rows.begin(), board.rows.begin() + board.row_count,
                     [](const Board::Row& it) { return it.type >= 0 && it.type < kDeviceTypes; });
}

/// With `remove_dead`, the boards of dead processes are removed, and not given.
void collect(const fs::path& folder, bool remove_dead, std::vector<BoardCopy>& found) {
  for (fs::path& path : entries_of(folder)) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
    if (!file.valid()) continue;
    BoardCopy copy{std::move(path)};
    const bool readable = read_board(file, *copy.board);
    copy.alive = is_locked(file);
    if (remove_dead && !copy.alive) {
      if (readable || !is_new(file)) unlink(copy.path.c_str());
    } else if (readable) {
      found.push_back(std::move(copy));
    }
  }
}

void sort_by_rank(std::vector<BoardCopy>& boards) {
  std::ranges::sort(boards, {}, [](const BoardCopy& it) {
    const std::string_view rank = it.board->rank.get();
    return std::tuple(rank.size(), rank, it.board->is_worker, it.board->started);
  });
}

}  // namespace

fs::path board_folder(const fs::path& parent) {
  fs::path folder = parent / concat("tallyalloc-", geteuid());
  struct stat status{};
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail_on(folder);
  if (lstat(folder.c_str(), &status) != 0) fail_on(folder);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(Errc::kInvalidArgument, printable(folder.native()),
                " is not a folder that only you can enter; remove it");
  }
  return folder;
}

std::vector<BoardCopy> live_boards(const fs::path& folder) {
  std::vector<BoardCopy> boards;
  collect(folder, true, boards);
  for (const fs::path& path : entries_of(folder)) {
    const Descriptor run(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW));
    if (!run.valid()) continue;
    const bool just_made = is_new(run) && entries_of(path).empty();
    const bool abandoned = !is_locked(run) && !just_made;
    collect(path, abandoned, boards);
    if (abandoned) rmdir(path.c_str());
  }
  std::erase_if(boards, [](const BoardCopy& it) { return !it.alive; });
  sort_by_rank(boards);
  return boards;
}

std::uint64_t ask_for_holders(const BoardCopy& copy) {
  const std::uint64_t question = copy.board->answered + 1;
  const Descriptor file(open(copy.path.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW));
  const bool asked =
      pwrite(file.number(), &question, sizeof question, offsetof(Board, question)) > 0;
  return asked ? question : copy.board->answered;
}

RunFolder::RunFolder() {
  std::string path = board_folder() / "run-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) fail_on(path);
  path_ = path;
  lock_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY));
  if (flock(lock_.number(), LOCK_EX) != 0) fail_on(path);
}

RunFolder::~RunFolder() {
  attempt([this] {
    std::vector<BoardCopy> alive;
    collect(path_, true, alive);
    rmdir(path_.c_str());
  });
}

std::vector<BoardCopy> RunFolder::boards() const {
  std::vector<BoardCopy> all;
  collect(path_, false, all);
  sort_by_rank(all);
  return all;
}

}  // namespace tally
