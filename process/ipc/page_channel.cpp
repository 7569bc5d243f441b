#include "process/ipc/page_channel.h"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstddef>
#include <cstring>
#include <system_error>
#include <type_traits>

#include "base/attempt.h"
#include "base/fork_guard.h"
#include "base/service_thread.h"
#include "base/text.h"

namespace tally::ipc {
namespace {

static_assert(std::has_unique_object_representations_v<Ticket>);

/// Receivers are served in turn, so one may have to wait for many before it.
constexpr timeval kReceiversPatience{.tv_sec = 300};
constexpr timeval kOwnersPatience{.tv_sec = 30};

/// A page, with its descriptor attached, or the reason why there is none.
struct Reply {
  Bytes size = 0;
  std::array<char, 504> refusal{};
};

[[noreturn]] void fail(std::string_view what) {
  const std::string cause = errno == EAGAIN ? "no answer" : std::generic_category().message(errno);
  throw Error(Errc::kDriver, what, ": ", cause);
}

Descriptor make_socket() {
  Descriptor result(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!result.valid()) fail("cannot make a socket for sharing GPU memory");
  return result;
}

/// `attach` is bind or connect.
template <typename Attach>
bool attach_to(const Descriptor& socket, std::uint64_t number, Attach attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = concat("tallyalloc-", hex(number)).copy(&address.sun_path[1], 100);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return TEMP_FAILURE_RETRY(attach(socket.number(), reinterpret_cast<sockaddr*>(&address), size)) ==
         0;
}

void set_patience(const Descriptor& socket, timeval patience) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket.number(), SOL_SOCKET, option, &patience, sizeof patience);
  }
}

void require_trusted_peer(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool known = getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  if (known && (peer.uid == geteuid() || peer.uid == 0 || geteuid() == 0)) return;
  throw Error(Errc::kInvalidArgument, "pages are shared only between processes of one user");
}

/// One datagram, with room for one descriptor.
struct Envelope {
  Envelope(void* data, std::size_t size) : body{data, size} {}

  iovec body;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

template <typename Message>
void send(const Descriptor& socket, Message message, const Descriptor& attached = {}) {
  Envelope envelope(&message, sizeof message);
  const int number = attached.number();
  cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  *rights = {CMSG_LEN(sizeof number), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  if (!attached.valid()) envelope.header.msg_controllen = 0;
  if (TEMP_FAILURE_RETRY(sendmsg(socket.number(), &envelope.header, MSG_NOSIGNAL)) < 0) {
    fail("the sharing of GPU memory broke off");
  }
}

/// Gives the descriptor that came with it, if any.
template <typename Message>
Descriptor receive(const Descriptor& socket, Message& message) {
  Envelope envelope(&message, sizeof message);
  const auto size =
      TEMP_FAILURE_RETRY(recvmsg(socket.number(), &envelope.header, MSG_CMSG_CLOEXEC));
  int number = -1;
  if (const cmsghdr* const rights = size > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  Descriptor attached(number);
  if (size == sizeof message && (envelope.header.msg_flags & MSG_CTRUNC) == 0) return attached;
  if (size >= 0) errno = size == sizeof message ? EMFILE : ECONNRESET;
  fail("the sharing of GPU memory broke off");
}

class Server {
 public:
  explicit Server(Allocator& allocator) : allocator_(allocator) {
    if (getrandom(&identity_, offsetof(Ticket, device_type), 0) < 0) fail("getrandom failed");
    if (!attach_to(listener_, identity_.socket, bind) ||
        listen(listener_.number(), SOMAXCONN) != 0) {
      fail("cannot listen on a socket for sharing GPU memory");
    }
    start_service_thread("tallyalloc-ipc", [this] { serve(); });
  }

  const Ticket& identity() const { return identity_; }

 private:
  [[noreturn]] void serve() {
    for (;;) {
      const Descriptor peer(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
      if (peer.valid()) {
        attempt([&] { answer(peer); });
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));  // out of descriptors
      }
    }
  }

  void answer(const Descriptor& peer) const {
    require_trusted_peer(peer);
    set_patience(peer, kOwnersPatience);
    Ticket ticket;
    receive(peer, ticket);
    try {
      if (ticket.secret != identity_.secret || ticket.device_type < 0 ||
          ticket.device_type >= kDeviceTypes) {
        throw Error(Errc::kInvalidArgument, "the handle is damaged");
      }
      const Device device{static_cast<DeviceType>(ticket.device_type), ticket.device_index};
      DeviceCache* const owner = allocator_.devices.find(device);
      if (owner == nullptr) throw Error(Errc::kInvalidArgument, "that device has shared nothing");
      owner->exports.supply({device, ticket.base, ticket.size, ticket.fingerprint},
                            [&](const PageFile& page) {
                              send(peer, Reply{page.size}, page.file);
                              char received = 0;
                              receive(peer, received);
                            });
    } catch (const Error& error) {
      Reply reply;
      std::string_view(error.what()).copy(reply.refusal.data(), reply.refusal.size() - 1);
      send(peer, reply);
    }
  }

  Allocator& allocator_;
  Ticket identity_;
  Descriptor listener_ = make_socket();
  // A child that kept the socket would leave receivers waiting after the owner has gone.
  ForkGuard::Entry close_in_child_{[this] { listener_ = {}; }};
};

}  // namespace

Ticket offer(Allocator& allocator, const PageRun& run) {
  static Server* const server = new Server(allocator);
  Ticket ticket = server->identity();
  ticket.device_type = static_cast<std::int32_t>(run.device.type);
  ticket.device_index = run.device.index;
  ticket.base = run.base;
  ticket.size = run.size;
  ticket.fingerprint = run.fingerprint;
  return ticket;
}

void fetch(const Ticket& ticket, const PageSink& sink) {
  const Descriptor owner = make_socket();
  set_patience(owner, kReceiversPatience);
  if (!attach_to(owner, ticket.socket, connect)) {
    fail(
        "cannot reach the process that shared this GPU memory; it has ended, or it is in another "
        "network namespace and needs mode=segments");
  }
  require_trusted_peer(owner);
  send(owner, ticket);
  for (Bytes fetched = 0; fetched < ticket.size;) {
    Reply reply;
    Descriptor file = receive(owner, reply);
    if (!file.valid()) {
      reply.refusal.back() = '\0';
      throw Error(Errc::kInvalidPointer,
                  "cannot open shared GPU memory: ", printable(reply.refusal.data()));
    }
    send(owner, char{});
    sink({std::move(file), reply.size});
    fetched += reply.size;
  }
}

}  // namespace tally::ipc
