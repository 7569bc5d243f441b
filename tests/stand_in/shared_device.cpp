#include "tests/stand_in/shared_device.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <random>

#include "tests/stand_in/host.h"

namespace stand_in::detail {
namespace {

struct Slot {
  std::int64_t pid = 0;
  std::array<std::uint64_t, 15> held{};
};

/// The lock of slot 0 guards the file.
class SharedFile {
 public:
  /// Null if nothing is shared.
  static SharedFile* instance() {
    static const char* const path = std::getenv("STAND_IN_SHARED_DEVICE");
    static SharedFile* const file = path != nullptr ? new SharedFile(path) : nullptr;
    return file;
  }

  std::uint64_t id() const {
    struct stat status{};
    host_must(fstat(file_, &status) == 0, "fstat");
    return status.st_ino * 1'000'003 + status.st_dev;
  }

  std::map<int, std::uint64_t> others(int device) const {
    std::map<int, std::uint64_t> held;
    Slot slot;
    for (off_t at = 1; pread(file_, &slot, sizeof slot, at * kSize) == kSize; ++at) {
      struct flock holder = lock_of(at, F_WRLCK);
      host_must(fcntl(file_, F_GETLK, &holder) == 0, "fcntl");
      if (holder.l_type != F_UNLCK)
        held[static_cast<int>(slot.pid)] = slot.held.at(static_cast<std::size_t>(device));
    }
    return held;
  }

  bool publish(int device, std::uint64_t bytes, std::uint64_t most) {
    const bool limited = most != UINT64_MAX;
    // A neighbour that is stopped at this point holds up those that allocate, but none that frees.
    if (limited) set_lock(0, F_WRLCK, F_SETLKW);
    std::uint64_t all = bytes;
    for (const auto& [pid, held] : others(device)) all += held;
    if (all <= most) {
      own_.held.at(static_cast<std::size_t>(device)) = bytes;
      write_own();
    }
    if (limited) set_lock(0, F_UNLCK, F_SETLK);
    return all <= most;
  }

 private:
  static constexpr off_t kSize = sizeof(Slot);

  explicit SharedFile(const char* path)
      : file_(open(path, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR)) {
    host_must(file_ >= 0, "opening STAND_IN_SHARED_DEVICE");
    set_lock(0, F_WRLCK, F_SETLKW);
    while (!set_lock(place_, F_WRLCK, F_SETLK)) ++place_;
    write_own();
    set_lock(0, F_UNLCK, F_SETLK);
  }

  static struct flock lock_of(off_t slot, short type) {
    return {type, SEEK_SET, slot * kSize, kSize, 0};
  }

  bool set_lock(off_t slot, short type, int command) const {
    struct flock lock = lock_of(slot, type);
    return TEMP_FAILURE_RETRY(fcntl(file_, command, &lock)) == 0;
  }

  void write_own() const {
    host_must(pwrite(file_, &own_, sizeof own_, place_ * kSize) == kSize, "pwrite");
  }

  const int file_;
  off_t place_ = 1;
  Slot own_{getpid()};
};

}  // namespace

std::uint64_t machine_id() {
  static const std::uint64_t id = [] {
    std::random_device random;
    const SharedFile* const file = SharedFile::instance();
    return file != nullptr ? file->id() : std::uniform_int_distribution<std::uint64_t>()(random);
  }();
  return id;
}

std::map<int, std::uint64_t> held_by_others(int device) {
  const SharedFile* const file = SharedFile::instance();
  return file != nullptr ? file->others(device) : std::map<int, std::uint64_t>();
}

bool publish_held(int device, std::uint64_t bytes, std::uint64_t most) {
  SharedFile* const file = SharedFile::instance();
  return file == nullptr || file->publish(device, bytes, most);
}

}  // namespace stand_in::detail
