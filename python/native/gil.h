// Giving up and taking the GIL, on a thread that may be a daemon.
//
// Once Python is shutting down, it ends any other thread that asks for the GIL, by unwinding its
// stack. That would abort the process at the first function that may not throw. So such a thread is
// parked until the process has gone, as Python itself does from 3.14 on.
#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace tally::python {

/// For a step that may wait for the GIL. It must hold no lock and own no Python object.
template <typename Step>
auto park_if_python_ends(Step step) {
  try {
    return step();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    park_if_python_ends([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

class GilHeld {
 public:
  GilHeld() = default;
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = park_if_python_ends(PyGILState_Ensure);
};

}  // namespace tally::python
