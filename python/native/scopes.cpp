// Python's tags and regions.
//
// The current Scope is in a context variable, so each thread and each asyncio task has its own.
// Scopes are entered and left here and not in Python code, where Ctrl-C could come in between.
#include <algorithm>
#include <utility>

#include "python/native/bindings.h"
#include "python/native/thread_readers.h"

namespace tally::python {
namespace {

using ScopeReaders = ThreadReaders<Scope>;

constexpr const char* kCapsule = "tallyalloc scope";

PyObject* variable() {
  static PyObject* const instance = PyContextVar_New("tallyalloc_scope", Py_None);
  return instance;
}

/// For a call that may run Python code, if only a finalizer.
template <typename Call>
void check(Call call) {
  if (!nb::steal(park_if_python_ends(call))) throw nb::python_error();
}

void set_variable(nb::handle value) {
  check([value] { return PyContextVar_Set(variable(), value.ptr()); });
}

void set_levels(Levels levels) {
  set_variable(nb::capsule(new ScopePtr(bridge().scopes().make_scope(std::move(levels))), kCapsule,
                           [](void* it) noexcept { delete static_cast<ScopePtr*>(it); }));
}

// An allocation must not wait for the GIL, so it cannot ask for the variable's value. But a context
// keeps its values in a tree that never changes, which can be walked as the garbage collector does.
int look_for_scope(PyObject* object, void* found) {
  if (PyCapsule_IsValid(object, kCapsule) != 0) {
    *static_cast<const Scope**>(found) =
        static_cast<ScopePtr*>(PyCapsule_GetPointer(object, kCapsule))->get();
    return 1;
  }
  const PyTypeObject& type = *Py_TYPE(object);
  const bool is_node = (type.tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 &&
                       std::string_view(type.tp_name).starts_with("hamt");
  return is_node ? type.tp_traverse(object, look_for_scope, found) : 0;
}

const Scope* find_scope() {
  return ScopeReaders::read([](const PyThreadState& thread) {
    const Scope* found = nullptr;
    if (thread.context != nullptr) {
      Py_TYPE(thread.context)
          ->tp_traverse(thread.context, look_for_scope, static_cast<void*>(&found));
    }
    return found;
  });
}

/// A tag or a region. One may be entered several times, on any threads.
class Name {
 public:
  Name(std::string text, bool is_region) : text_(std::move(text)), is_region_(is_region) {}

  void enter() {
    Levels levels = bridge().scopes().current_levels();
    levels.push_back(open_.emplace_back(bridge().scopes().open_level(text_, is_region_)));
    set_levels(std::move(levels));
  }

  // A generator can be finished by another task or thread than the one that began it.
  void leave() {
    if (open_.empty()) throw Error(Errc::kInvalidArgument, "the tag has not been entered");
    const Levels around = open_.size() > 1 ? bridge().scopes().current_levels() : Levels();
    auto own = std::find_first_of(open_.rbegin(), open_.rend(), around.begin(), around.end());
    if (own == open_.rend()) own = open_.rbegin();
    bridge().scopes().close_level(**own);
    open_.erase(std::next(own).base());
  }

 private:
  const std::string text_;
  const bool is_region_;
  Levels open_;
};

/// Levels that count only inside `with`: a generator's, or those that work has brought to a thread.
/// What is opened inside, and not closed, joins them.
class Detour {
 public:
  Detour(Levels own, bool nests) : own_(std::move(own)), nests_(nests) {}

  void enter() {
    PyObject* before = nullptr;
    PyContextVar_Get(variable(), nullptr, &before);
    before_ = nb::steal(before);
    Levels levels = around_ = bridge().scopes().current_levels();
    if (!nests_) levels.clear();
    for (const auto& it : own_) {
      if (std::ranges::count(levels, it) == 0) levels.push_back(it);
    }
    set_levels(std::move(levels));
  }

  void leave() {
    own_ = bridge().scopes().current_levels();
    std::erase_if(own_, [this](const auto& it) { return std::ranges::count(around_, it) > 0; });
    set_variable(std::exchange(before_, nb::none()));
    bridge().scopes().make_scope(std::exchange(around_, {}));  // for the relay
  }

 private:
  Levels own_;
  const bool nests_;
  Levels around_;
  nb::object before_ = nb::none();
};

/// The levels that were open where it was made.
struct Surroundings {
  Levels levels = bridge().scopes().current_levels();
};

}  // namespace

void bind_scopes(nb::module_& module) {
  nb::class_<Name>(module, "Name")
      .def(nb::init<std::string, bool>())
      .def("__enter__",
           [](nb::pointer_and_handle<Name> self) {
             check([&] { return PyObject_CallMethod(self.h.ptr(), "_prepare", nullptr); });
             self.p->enter();
           })
      .def("__exit__", [](Name& self, const nb::args& /*failure*/) { self.leave(); });
  nb::class_<Detour>(module, "Detour")
      .def("__init__", [](Detour* self) { new (self) Detour({}, true); })
      .def("__enter__", &Detour::enter)
      .def("__exit__", [](Detour& self, const nb::args& /*failure*/) { self.leave(); });
  nb::class_<Surroundings>(module, "Surroundings")
      .def(nb::init<>())
      .def("__bool__", [](const Surroundings& self) { return !self.levels.empty(); })
      .def("visit", [](const Surroundings& self) { return Detour(self.levels, false); });
  module.def("follow_scopes", [](bool on) {
    if (on) bridge().scopes().set_scope_finder(find_scope);
    ScopeReaders::allow(on);
  });
  module.def("relay_scope",
             [] { bridge().scopes().make_scope(bridge().scopes().current_levels()); });
}

}  // namespace tally::python
