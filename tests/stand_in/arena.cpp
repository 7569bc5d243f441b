#include "tests/stand_in/arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "tests/stand_in/gate.h"

namespace stand_in::detail {
namespace {

constexpr std::uint64_t kMagic = 0x6e692d646e617473;  // "stand-in"

std::uint64_t whole_pages(std::uint64_t size) {
  return (size + host_page() - 1) / host_page() * host_page();
}

// Unlike dup, this makes a new description. A process may do it even when it is not dumpable.
Descriptor reopen(int file, int mode) {
  const std::string path = "/proc/thread-self/fd/" + std::to_string(file);
  Descriptor opened{open(path.c_str(), mode | O_CLOEXEC)};
  host_must(opened.valid() || errno == EMFILE || errno == ENFILE, "open");
  return opened;
}

struct flock lock_on(const Label& label, short type) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(label.position);
  range.l_len = sizeof label;
  return range;
}

bool try_lock(int file, const Label& label, short type) {
  struct flock range = lock_on(label, type);
  if (fcntl(file, F_OFD_SETLK, &range) == 0) return true;
  host_must(errno == EAGAIN || errno == EACCES, "fcntl");
  return false;
}

}  // namespace

std::uint64_t host_page() {
  return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

Arena::Arena() : file_(memfd_create("stand-in driver", MFD_CLOEXEC)), token_(random_token()) {
  host_must(file_.valid(), "memfd_create");
}

Arena::Arena(int exported, const Label& label)
    : file_(reopen(exported, O_RDWR)), token_(label.arena) {
  refuse_if(!file_.valid(), CUDA_ERROR_OUT_OF_MEMORY);
}

std::optional<Label> Arena::label_of(int exported) {
  Label label{};
  const off_t position = lseek(exported, 0, SEEK_CUR);
  if (position < 0 || pread(exported, &label, sizeof label, position) != sizeof label ||
      label.magic != kMagic) {
    return std::nullopt;
  }
  return label;
}

std::uint64_t Arena::grow(std::uint64_t size) {
  const std::uint64_t offset = std::exchange(pages_end_, pages_end_ + whole_pages(size));
  host_must(ftruncate(file(), static_cast<off_t>(pages_end_)) == 0, "ftruncate");
  return offset;
}

void Arena::discard(std::uint64_t file_offset, std::uint64_t size) const {
  host_must(fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                      static_cast<off_t>(file_offset), static_cast<off_t>(whole_pages(size))) == 0,
            "fallocate");
}

Label Arena::add_label(std::uint64_t file_offset, std::uint64_t size, Kind kind, int device) {
  const Label label{kMagic, token_, labels_end_, file_offset, size, kind, device};
  labels_end_ += sizeof label;
  host_must(
      pwrite(file(), &label, sizeof label, static_cast<off_t>(label.position)) == sizeof label,
      "pwrite");
  return label;
}

Descriptor Arena::export_descriptor(const Label& label) const {
  Descriptor exported = reopen(file(), O_RDONLY);
  if (exported.valid()) {
    host_must(lseek(exported.get(), static_cast<off_t>(label.position), SEEK_SET) >= 0, "lseek");
    host_must(try_lock(exported.get(), label, F_RDLCK), "fcntl");
  }
  return exported;
}

// Cannot meet the write lock: the caller has a descriptor that holds the label, or has just made
// it.
void Arena::hold(const Label& label) const {
  host_must(try_lock(file(), label, F_RDLCK), "fcntl");
}

bool Arena::held_elsewhere(const Label& label) const {
  struct flock range = lock_on(label, F_WRLCK);
  host_must(fcntl(file(), F_OFD_GETLK, &range) == 0, "fcntl");
  return range.l_type != F_UNLCK;
}

// Unlocks first, or two processes that let go at once could each see the other's hold.
bool Arena::let_go(const Label& label) const {
  try_lock(file(), label, F_UNLCK);
  if (!try_lock(file(), label, F_WRLCK)) return false;
  discard(label.file_offset, label.size);
  try_lock(file(), label, F_UNLCK);
  return true;
}

}  // namespace stand_in::detail
