// Takes the Python stack of a thread that is about to allocate, and numbers the distinct ones.
// Lock: the GIL.
#pragma once

#include <Python.h>
#include <frameobject.h>

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "python/native/values.h"

namespace tally::python {

/// Stacks are taken from its making until stop(). Profiles that overlap share one.
class Stacks {
 public:
  static std::shared_ptr<Stacks> share() {
    std::shared_ptr<Stacks> stacks = current().lock();
    if (stacks == nullptr) current() = stacks = std::make_shared<Stacks>();
    if (stacks->takers_++ == 0) bridge().scopes().set_allocation_hook(take);
    return stacks;
  }

  void stop() {
    if (--takers_ > 0) return;
    bridge().scopes().set_allocation_hook(nullptr);
    current().reset();
  }

  /// The number of the stack that this thread's allocation came from, or 0. Needs no GIL.
  static std::uint32_t& taken() {
    thread_local std::uint32_t number = 0;
    return number;
  }

  /// By number: (file, line, function) for each frame, the innermost first.
  nb::dict described() const {
    nb::dict all;
    for (const auto& [frames, number] : numbers_) {
      nb::list lines;
      for (const auto& [pointer, line] : frames) {
        const nb::handle code(pointer);
        lines.append(nb::make_tuple(code.attr("co_filename"), line, code.attr("co_name")));
      }
      all[nb::int_(number)] = lines;
    }
    return all;
  }

 private:
  using Frames = std::vector<std::pair<PyObject*, int>>;  // code and line

  static std::weak_ptr<Stacks>& current() {
    static auto* const stacks = new std::weak_ptr<Stacks>;
    return *stacks;
  }

  // This runs no Python code, in which a KeyboardInterrupt could be raised and lost.
  static void take() {
    taken() = 0;
    if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return;
    const GilHeld gil;
    const nb::error_scope pending;
    Frames frames;
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame.is_valid()) {
      auto* const native = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(native)));
      frames.emplace_back(code.ptr(), PyFrame_GetLineNumber(native));
      frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(native)));
    }
    if (const std::shared_ptr<Stacks> stacks = current().lock()) taken() = stacks->number(frames);
  }

  std::uint32_t number(const Frames& frames) {
    const auto [entry, added] = numbers_.try_emplace(frames, numbers_.size() + 1);
    if (added) {
      for (const auto& [code, line] : frames) kept_.push_back(nb::borrow(code));
    }
    return entry->second;
  }

  int takers_ = 0;
  std::map<Frames, std::uint32_t> numbers_;
  std::vector<nb::object> kept_;
};

}  // namespace tally::python
