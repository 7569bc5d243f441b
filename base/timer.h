// A thread that calls one function again and again, for as long as that has work to do.
//
// The thread starts at the first wake(), and ends when the function wants no further call. So a
// process that is owed nothing has no thread. A forked child starts its own when it needs one. No
// call is under way once the process has begun to exit, as the driver may be shutting down by then.
// Lock: its own, which is not held around the function.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "base/nanos.h"

namespace tally {

class Timer {
 public:
  /// Says how soon it wants its next call, or nothing if that can wait for a wake().
  using Step = std::function<std::optional<Nanos>()>;

  explicit Timer(Step step);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  /// Waits for a call that is under way.
  ~Timer();

  /// Makes sure that another call comes. Throws if no thread can be started.
  void wake();

 private:
  class Gate;
  class Shared;
  const std::shared_ptr<Shared> shared_;  // with the thread, which may be asleep when we end
};

}  // namespace tally
