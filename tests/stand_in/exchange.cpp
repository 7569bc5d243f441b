#include "tests/stand_in/exchange.h"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <chrono>
#include <cinttypes>
#include <csignal>
#include <cstring>
#include <mutex>
#include <thread>

#include "tests/stand_in/gate.h"

namespace stand_in::detail {
namespace {

struct Request {
  Question question;
  std::uint64_t object;
};

std::uint64_t own_name = 0;
int listener = -1;

// A status, with room for one descriptor beside it.
struct Envelope {
  explicit Envelope(Status& status) : content{&status, sizeof status} {
    message.msg_iov = &content;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec content;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
};

template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

Descriptor new_socket() {
  Descriptor made{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
  refuse_if(!made.valid(), CUDA_ERROR_OUT_OF_MEMORY);
  return made;
}

// `attach` is bind or connect.
template <class Attach>
bool attach_to(std::uint64_t process, int socket, const Attach& attach) {
  sockaddr_un address{AF_UNIX, {}};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "stand-in-driver-%" PRIx64,
                process);
  return uninterrupted([&] {
           return attach(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
         }) == 0;
}

bool same_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void send_answer(int connection, Answer answer) {
  Envelope envelope{answer.status};
  if (answer.descriptor.valid()) {
    const int number = answer.descriptor.get();
    cmsghdr* const header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof number);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &number, sizeof number);
  } else {
    envelope.message.msg_controllen = 0;
  }
  sendmsg(connection, &envelope.message, MSG_NOSIGNAL);
}

Answer receive_answer(int connection) {
  Answer answer;
  Envelope envelope{answer.status};
  if (uninterrupted([&] { return recvmsg(connection, &envelope.message, MSG_CMSG_CLOEXEC); }) <=
      0) {
    return {};
  }
  if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
    answer.descriptor = Descriptor{number};
  }
  return answer;
}

[[noreturn]] void serve(int socket, Responder responder) {
  for (;;) {
    const Descriptor connection{accept4(socket, nullptr, nullptr, SOCK_CLOEXEC)};
    if (!connection.valid()) {
      // The process is out of descriptors, and may yet close some.
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
      continue;
    }
    Request request{};
    if (!same_user(connection.get()) ||
        recv(connection.get(), &request, sizeof request, 0) != sizeof request) {
      continue;
    }
    // Held until the descriptor that was sent is closed, or it would pass for an importer's.
    const auto held = lock("another process");
    send_answer(connection.get(), responder(request.question, request.object));
  }
}

// A child that kept the socket would leave questions unanswered once the parent is gone.
void stop_listening_in_child() {
  if (listener >= 0) close(std::exchange(listener, -1));
  own_name = 0;
}

}  // namespace

std::uint64_t listen_with(Responder responder) {
  if (own_name != 0) return own_name;
  static std::once_flag watching;
  std::call_once(watching, [] { pthread_atfork(nullptr, nullptr, stop_listening_in_child); });
  listener = new_socket().release();
  own_name = random_token();
  host_must(attach_to(own_name, listener, bind) && listen(listener, SOMAXCONN) == 0, "listen");
  // The thread inherits this mask, and so never takes a signal that is meant for the application.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(serve, listener, responder).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return own_name;
}

bool is_this_process(std::uint64_t process) {
  return own_name != 0 && process == own_name;
}

Answer ask(const Remote& remote, Question question) {
  const Descriptor connection = new_socket();
  const Request request{question, remote.object};
  Answer answer;
  without_lock([&] {
    if (attach_to(remote.process, connection.get(), connect) && same_user(connection.get()) &&
        send(connection.get(), &request, sizeof request, MSG_NOSIGNAL) == sizeof request) {
      answer = receive_answer(connection.get());
    }
  });
  return answer;
}

}  // namespace stand_in::detail
