// Lets threads read their own Python state without the GIL.
//
// Python frees the state of daemon threads as it shuts down. So reading is switched off before
// that, which waits for the threads that are at it.
#pragma once

#include <Python.h>
#include <pthread.h>

#include <atomic>
#include <thread>

namespace tally::python {

/// Each `Purpose` is switched on its own.
template <typename Purpose>
class ThreadReaders {
 public:
  static void allow(bool on) {
    static const int registered [[maybe_unused]] =
        pthread_atfork(nullptr, nullptr, [] { readers_ = 0; });
    allowed_ = on;
    while (!on && readers_ > 0) std::this_thread::yield();
  }

  /// `look` gives a pointer. This gives null if reading is off, or the thread has no Python state.
  template <typename Look>
  static auto read(Look look) {
    ++readers_;
    // The GPU bundle builds this module where there may be no Abseil.
    const struct Done {
      ~Done() { --readers_; }
    } done;
    const PyThreadState* const thread = allowed_ ? PyGILState_GetThisThreadState() : nullptr;
    return thread != nullptr ? look(*thread) : nullptr;
  }

 private:
  static inline std::atomic<bool> allowed_ = false;
  static inline std::atomic<int> readers_ = 0;
};

}  // namespace tally::python
