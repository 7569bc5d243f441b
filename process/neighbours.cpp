#include "process/neighbours.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>
#include <list>
#include <random>

#include "base/attempt.h"
#include "base/descriptor.h"
#include "base/service_thread.h"
#include "process/watch/board_folder.h"

namespace tally {
namespace neighbours {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

/// The number changes with the layout of a Plea.
constexpr std::string_view kSocketPrefix = "gpu1-";
constexpr Nanos kLongestAnswer = std::chrono::seconds(1);

/// The reply is one byte: whether anything has gone back, or enough is free.
struct Plea {
  Bytes wanted = 0;
  Nanos patience{};
  std::uintptr_t asker = 0;  ///< The address of its allocator.
};

Descriptor open_socket(int flags) {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0));
}

/// `attach` is bind or connect.
template <typename Attach>
bool attach_at(const Descriptor& socket, const fs::path& path, Attach attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.native().copy(address.sun_path, sizeof address.sun_path - 1);
  return attach(socket.number(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

/// Nothing for another user's.
std::optional<pid_t> process_behind(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool known = getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return known && peer.uid == geteuid() ? std::optional(peer.pid) : std::nullopt;
}

/// Connects to the sockets whose names begin so, without waiting. Removes those of dead processes.
std::vector<Descriptor> call_all(std::string_view prefix) {
  std::vector<Descriptor> lines;
  for (const fs::directory_entry& it : fs::directory_iterator(board_folder())) {
    if (!it.path().filename().native().starts_with(prefix)) continue;
    Descriptor line = open_socket(SOCK_NONBLOCK);
    if (attach_at(line, it.path(), connect)) {
      if (process_behind(line)) lines.push_back(std::move(line));
    } else if (errno == ECONNREFUSED) {
      unlink(it.path().c_str());
    }
  }
  return lines;
}

bool wait_for_any(std::span<pollfd> lines, Clock::time_point deadline) {
  const auto left = [&] {
    const auto time = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    return std::max(static_cast<int>(time.count()), 0);
  };
  return TEMP_FAILURE_RETRY(poll(lines.data(), lines.size(), left())) > 0;
}

class Listeners {
 public:
  /// Never destroyed, as its threads never end.
  static Listeners& instance() {
    static auto* const all = new Listeners;
    return *all;
  }

  void join(const Allocator& allocator, Device device, const std::string& uuid) {
    const MutexLock lock(mutex_);
    const auto known = std::ranges::find(gpus_, uuid, &Gpu::uuid);
    (known != gpus_.end() ? *known : listen_for(uuid)).members.emplace(&allocator, device);
  }

  void leave(const Allocator& allocator) {
    const MutexLock lock(mutex_);
    for (Gpu& it : gpus_) it.members.erase(&allocator);
  }

 private:
  struct Gpu {
    std::string uuid;
    fs::path path;
    Descriptor socket;
    std::map<const Allocator*, Device> members;
  };

  Gpu& listen_for(const std::string& uuid) TALLY_REQUIRES(mutex_) {
    // The driver has been loaded by now, so this runs before it shuts down.
    if (gpus_.empty()) std::atexit([] { instance().close(); });
    call_all(kSocketPrefix);
    const std::string name = concat(kSocketPrefix, uuid, "-", hex(std::random_device()()));
    const fs::path folder = board_folder();
    std::list<Gpu> made;
    Gpu& gpu = made.emplace_back(Gpu{uuid, folder / name, open_socket(0)});
    // Until it listens, others would take it for a dead one's.
    const fs::path unready = folder / concat(".", name);
    if (!attach_at(gpu.socket, unready, bind) || listen(gpu.socket.number(), SOMAXCONN) != 0) {
      throw std::system_error(errno, std::generic_category(), folder.native());
    }
    fs::rename(unready, gpu.path);
    start_service_thread("tallyalloc-gpu", [this, &gpu] { serve(gpu); });
    gpus_.splice(gpus_.end(), made);
    return gpu;
  }

  [[noreturn]] void serve(const Gpu& gpu) {
    for (;;) {
      const Descriptor line(accept4(gpu.socket.number(), nullptr, nullptr, SOCK_CLOEXEC));
      if (line.valid()) {
        attempt([&] { answer(gpu, line); });
      } else {
        std::this_thread::sleep_for(kLongestAnswer);  // out of descriptors
      }
    }
  }

  void answer(const Gpu& gpu, const Descriptor& line) {
    const std::optional<pid_t> process = process_behind(line);
    pollfd state{line.number(), POLLIN};
    Plea plea;
    // An asker that has hung up needs nothing any more.
    if (!process || !wait_for_any({&state, 1}, Clock::now() + kLongestAnswer / 10) ||
        (state.revents & POLLHUP) != 0 ||
        recv(line.number(), &plea, sizeof plea, 0) != sizeof plea) {
      return;
    }
    const auto deadline = Clock::now() + std::clamp(plea.patience, Nanos{}, kLongestAnswer);
    bool helped = false;
    const MutexLock lock(mutex_);
    for (const auto& [allocator, device] : gpu.members) {
      const bool is_asker =
          process == getpid() && plea.asker == reinterpret_cast<std::uintptr_t>(allocator);
      DeviceCache* const cache = is_asker ? nullptr : allocator->devices.find(device);
      if (cache != nullptr)
        helped |= cache->releases.answer(std::min(plea.wanted, cache->driver().capacity),
                                         deadline - Clock::now());
    }
    send(line.number(), &helped, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  void close() {
    const MutexLock lock(mutex_);
    for (Gpu& it : gpus_) {
      it.members.clear();
      unlink(it.path.c_str());
    }
  }

  Mutex mutex_;
  std::list<Gpu> gpus_ TALLY_GUARDED_BY(mutex_);
  // A child that kept a socket would leave askers waiting after its parent has gone.
  ForkGuard::Entry in_child_{[this]() TALLY_NO_LOCK_ANALYSIS { gpus_.clear(); }};
};

std::atomic<bool> any_joined = false;

bool ask(const Plea& plea, const std::string& uuid) {
  const auto deadline = Clock::now() + plea.patience;
  const std::vector<Descriptor> lines = call_all(concat(kSocketPrefix, uuid, "-"));
  std::vector<pollfd> waiting;
  for (const Descriptor& it : lines) {
    if (send(it.number(), &plea, sizeof plea, MSG_NOSIGNAL) > 0)
      waiting.push_back({it.number(), POLLIN});
  }
  while (!waiting.empty() && wait_for_any(waiting, deadline)) {
    for (const pollfd& it : waiting) {
      if (char helped = 0; it.revents != 0 && recv(it.fd, &helped, 1, 0) > 0 && helped != 0)
        return true;
    }
    std::erase_if(waiting, [](const pollfd& it) { return it.revents != 0; });
  }
  return false;
}

}  // namespace
}  // namespace neighbours

void join_neighbours(const Allocator& allocator, const DeviceCache& cache) {
  const std::string& uuid = cache.driver().info.uuid;
  if (!cache.device().is_gpu() || uuid.empty()) return;
  try {
    neighbours::any_joined = true;
    neighbours::Listeners::instance().join(allocator, cache.device(), uuid);
  } catch (const std::exception& error) {
    static std::atomic_flag told;
    tell_once(told, "other processes cannot ask this one for its idle memory: ", error.what());
  }
}

void leave_neighbours(const Allocator& allocator) {
  if (neighbours::any_joined) neighbours::Listeners::instance().leave(allocator);
}

bool ask_neighbours(const Allocator& asker, const std::string& uuid, Bytes wanted, Nanos patience) {
  return neighbours::ask({wanted, patience, reinterpret_cast<std::uintptr_t>(&asker)}, uuid);
}

}  // namespace tally
