// A forked process, and a channel to it. Each check runs in one, because a fault that it finds may
// end the process's use of the GPU, crash it or hang it.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/descriptor.h"

namespace tally::doctor {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  void send(const Json& message) const;
  /// Null if the other end has closed. Throws Error once the deadline has passed.
  Json receive(Clock::time_point deadline) const;

 private:
  Descriptor socket_;
};

class Child {
 public:
  /// What `body` throws is sent as {"error": message}. The caller has not started a GPU's driver.
  explicit Child(const std::function<void(const Channel&)>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  /// Kills the process if it still runs.
  ~Child();

  void send(const Json& message) const { channel_.send(message); }
  // These throw Error, with the cause, if the child has failed or the deadline passes.
  Json receive(Clock::time_point deadline);
  void expect_clean_exit(Clock::time_point deadline);

 private:
  Channel channel_{Descriptor()};
  pid_t process_ = 0;  // 0 once it has been waited for
};

}  // namespace tally::doctor
