#include "process/watch/publisher.h"

#include <sys/file.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <new>
#include <system_error>

#include "base/text.h"
#include "process/watch/board_folder.h"

namespace tally {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// Walking the heap holds the device lock, so it may take at most one part in this many of the
/// time.
constexpr int kWalkRarity = 200;
/// From so many rows on, a new one takes the place of one that has ended.
constexpr std::size_t kRowsBeforeReuse = 64;

Nanos time_now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

void check(bool worked, const fs::path& path) {
  if (!worked) throw std::system_error(errno, std::generic_category(), printable(path.native()));
}

// A write to a mapping for which /dev/shm has no room would end the process.
void make_room(const Descriptor& file, std::size_t rows, const fs::path& path) {
  errno = posix_fallocate(file.number(), 0, static_cast<off_t>(Board::size_with(rows)));
  check(errno == 0, path);
}

std::string own_command() {
  std::ifstream file("/proc/self/cmdline");
  std::string command;
  for (std::string word; std::getline(file, word, '\0');) {
    command += command.empty() ? fs::path(word).filename().native() : " " + word;
  }
  return command;
}

}  // namespace

void Publisher::add(Allocator& allocator, std::uint64_t instance, Device device) {
  const MutexLock lock(mutex_);
  if (failed_) return;
  try {
    if (board_ == nullptr) make_board();
    add_row(allocator, instance, device);
    timer_.wake();
  } catch (const std::exception& error) {
    failed_ = true;
    tell_user(concat("`tallyalloc top` will not show all of this process: ", error.what()));
  }
}

void Publisher::make_board() {
  fs::path folder = board_folder();
  live_boards(folder);  // which removes those of dead processes
  const char* const run = std::getenv("TALLYALLOC_REPORT");
  const fs::path name = fs::path(run != nullptr ? run : "").filename();
  const bool in_run = name.native().starts_with("run-") && fs::is_directory(folder / name);
  if (in_run) folder /= name;

  std::string path = folder / concat(getpid(), "-XXXXXX");
  const Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  check(file.valid() && flock(file.number(), LOCK_EX) == 0, path);
  make_room(file, 0, path);
  // The mapping keeps the lock once the file is closed, and a forked child gets neither.
  void* const mapping =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  check(mapping != MAP_FAILED && madvise(mapping, sizeof(Board), MADV_DONTFORK) == 0, path);

  auto* const board = static_cast<Board*>(mapping);
  const Role role = own_role();
  board->pid = getpid();
  board->started = time_now().count();
  board->is_worker = role.is_worker ? 1 : 0;
  board->rank.set(role.rank);
  board->host.set(role.host);
  board->command.set(own_command());
  std::atomic_ref(board->magic).store(Board::kMagic);
  path_ = path;
  board_ = board;
  has_launcher_ = in_run;
}

void Publisher::add_row(Allocator& allocator, std::uint64_t instance, Device device) {
  const std::uint64_t count = board_->row_count;
  const auto rows = std::span(board_->rows).first(count);
  const auto reusable =
      count < kRowsBeforeReuse ? rows.end() : std::ranges::find(rows, 1U, &Board::Row::ended);
  const auto at = static_cast<std::size_t>(reusable - rows.begin());
  if (at == board_->rows.size()) throw Error(Errc::kInvalidArgument, "it has over ", at, " caches");
  make_room(Descriptor(open(path_.c_str(), O_WRONLY | O_CLOEXEC)), at + 1, path_);
  Board::Row& row =
      board_->rows.at(at) = {static_cast<std::int32_t>(device.type), device.index, instance};
  owners_[&row] = &allocator;
  allocator.ledger.set_mirror(device, row.figures);
  if (at == count) std::atomic_ref(board_->row_count).store(count + 1);
}

void Publisher::remove(Allocator& allocator) {
  const MutexLock lock(mutex_);
  allocator.ledger.refresh_mirrors();
  allocator.ledger.drop_mirrors();
  for (const auto& [row, owner] : owners_) row->ended = owner == &allocator ? 1 : 0;
  std::erase_if(owners_, [](const auto& it) { return it.first->ended != 0; });
}

std::optional<Nanos> Publisher::refresh() {
  const MutexLock lock(mutex_);
  if (board_ == nullptr) return {};
  for (const auto& [row, owner] : owners_) owner->ledger.refresh_mirrors();
  const Nanos now = time_now();
  if (now >= next_second_) {
    next_second_ = std::max(next_second_ + 1s, now + 500ms);
    for (const auto& [row, owner] : owners_)
      row->history[row->seconds++ % Board::kSeconds] = row->figures.tally.allocated;
  }
  if (now >= next_walk_) answer(now);
  return 500ms;
}

void Publisher::answer(Nanos now) {
  const std::uint64_t question = std::atomic_ref(board_->question).load();
  if (question == board_->answered) return;
  for (const auto& [place, owner] : owners_) {
    Board::Row& row = *place;
    // A device gets its row just before it is open.
    DeviceCache* const cache = owner->devices.find(device_of(row));
    if (cache == nullptr) continue;
    const auto holders = cache->views.holders();
    for (std::size_t i = 0; i < row.holders.size(); ++i) {
      const Holder it = i < holders.size() ? holders[i] : Holder{};
      row.holders[i].name.set(describe_holder(it));
      row.holders[i].bytes = it.requested;
      row.holders[i].blocks = it.blocks;
    }
    row.shares = cache->views.shares();
  }
  std::atomic_ref(board_->answered).store(question);
  next_walk_ = now + kWalkRarity * (time_now() - now);
}

bool Publisher::has_launcher() {
  const MutexLock lock(mutex_);
  return has_launcher_ && !failed_;
}

void Publisher::set_failure_trace(std::string_view path) {
  const MutexLock lock(mutex_);
  if (board_ != nullptr) board_->failure_trace.set(path);
}

void Publisher::finish() {
  const MutexLock lock(mutex_);
  if (board_ == nullptr) return;
  for (const auto& [row, owner] : owners_) owner->ledger.refresh_mirrors();
  if (!has_launcher_ || failed_) unlink(path_.c_str());
}

}  // namespace tally
