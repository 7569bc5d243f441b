#include "command/doctor/child.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/text.h"

namespace tally::doctor {
namespace {

[[noreturn]] void fail_with_errno(std::string_view what) {
  throw Error(Errc::kDriver, what, ": ", std::strerror(errno));
}

[[noreturn]] void fail_as_late() {
  throw Error(Errc::kDriver, "it did not finish in time");
}

}  // namespace

// A failure to send means that the other end has gone, which the next receive() finds.
void Channel::send(const Json& message) const {
  const std::vector<std::uint8_t> bytes = Json::to_cbor(message);
  TEMP_FAILURE_RETRY(::send(socket_.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

Json Channel::receive(Clock::time_point deadline) const {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  pollfd waited{socket_.number(), POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&waited, 1, static_cast<int>(std::max<long>(left, 0)))) == 0) {
    fail_as_late();
  }
  std::vector<std::uint8_t> bytes(std::size_t{1} << 16);
  const auto size = TEMP_FAILURE_RETRY(recv(socket_.number(), bytes.data(), bytes.size(), 0));
  return size > 0 ? Json::from_cbor(bytes.begin(), bytes.begin() + size) : Json();
}

Child::Child(const std::function<void(const Channel&)>& body) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_with_errno("cannot make a socket");
  }
  channel_ = Channel(Descriptor(ends[0]));
  const Channel theirs{Descriptor(ends[1])};
  std::fflush(nullptr);
  process_ = fork();
  if (process_ < 0) fail_with_errno("cannot start a process");
  if (process_ > 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  try {
    body(theirs);
  } catch (const std::exception& error) {
    theirs.send({{"error", error.what()}});
    _exit(1);
  }
  std::exit(0);
}

// A process that is stuck inside a driver may never end, so it is not waited for.
Child::~Child() {
  if (process_ > 0) kill(process_, SIGKILL);
}

Json Child::receive(Clock::time_point deadline) {
  Json message = channel_.receive(deadline);
  if (message.contains("error")) throw Error(Errc::kDriver, message["error"].get<std::string>());
  if (!message.is_null()) return message;
  expect_clean_exit(deadline);
  throw Error(Errc::kDriver, "its process ended without an answer");
}

void Child::expect_clean_exit(Clock::time_point deadline) {
  int status = 0;
  while (waitpid(process_, &status, WNOHANG) == 0) {
    if (Clock::now() > deadline) fail_as_late();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  process_ = 0;
  if (status == 0) return;
  throw Error(Errc::kDriver, WIFSIGNALED(status)
                                 ? concat("its process crashed: ", strsignal(WTERMSIG(status)))
                                 : concat("its process ended with status ", WEXITSTATUS(status)));
}

}  // namespace tally::doctor
