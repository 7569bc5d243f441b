// What the search for keepers (_keepers.py) needs, and its thread for an out-of-memory error.
#include <future>
#include <ranges>
#include <thread>

#include "python/native/bindings.h"
#include "python/native/frames.h"

namespace tally::python {
namespace {

/// The search gives up by itself well before this, unless it cannot get the GIL.
constexpr auto kPatienceWithSearch = std::chrono::seconds(8);

/// Gives (function, name, value) for the variables of all running functions, the outermost first.
/// Before Python 3.13, reading a frame's f_locals would leave a copy that keeps them alive.
nb::list running_variables() {
  std::vector<std::array<nb::object, 3>> found;
#if TALLY_READS_FRAMES
  // Making a Python object here could start a collection, in which other threads may move on.
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       thread != nullptr; thread = PyThreadState_Next(thread)) {
    for (RawFrame* frame = innermost_frame(*thread); frame != nullptr; frame = caller_of(*frame)) {
      const PyCodeObject* const code = code_of(*frame);
      for (Py_ssize_t at = code != nullptr ? count_of_variables(*code) - 1 : -1; at >= 0; --at) {
        if (PyObject* const value = variable_at(*frame, at)) {
          found.push_back({nb::borrow(code->co_name), nb::borrow(name_of_variable(*code, at)),
                           nb::borrow(value)});
        }
      }
    }
  }
#endif
  nb::list variables;
  for (const auto& it : std::views::reverse(found))
    variables.append(nb::make_tuple(it[0], it[1], it[2]));
  return variables;
}

/// Leaked, as a search may be under way when Python shuts down.
std::atomic<PyObject*> keeper_search = nullptr;

std::vector<Keeper> run_search(const std::vector<std::vector<Address>>& samples) {
  const GilHeld gil;
  const nb::handle search(keeper_search);
  std::vector<Keeper> keepers;
  try {
    if (!search) return keepers;
    const nb::object given = nb::cast(samples);
    const nb::object found = park_if_python_ends(
        [&] { return nb::steal(PyObject_CallOneArg(search.ptr(), given.ptr())); });
    if (!found) throw nb::python_error();
    for (const nb::handle it : found)
      keepers.push_back({nb::cast<std::string>(it[0]), nb::cast<bool>(it[1])});
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("tallyalloc's search for what keeps memory alive");
  }
  return keepers;
}

// The failing thread may hold a lock that the GIL's owner waits for, and have modes of PyTorch's on
// that would run the user's code. So another thread searches.
std::vector<Keeper> find_keepers(const std::vector<std::vector<Address>>& samples) {
  if (keeper_search == nullptr) return {};
  std::packaged_task<std::vector<Keeper>()> task([samples] { return run_search(samples); });
  std::future<std::vector<Keeper>> result = task.get_future();
  std::thread(std::move(task)).detach();
  std::optional<GilReleased> unlocked;
  // PyGILState_Check() always says yes once there has been a second interpreter.
  const PyThreadState* const own = PyGILState_GetThisThreadState();
  if (own != nullptr && own == _PyThreadState_UncheckedGet()) unlocked.emplace();
  return result.wait_for(kPatienceWithSearch) == std::future_status::ready ? result.get()
                                                                           : std::vector<Keeper>();
}

/// Gives (device, tags, site, bytes, addresses of a few blocks) for each holder.
nb::list sampled_holders() {
  nb::list rows;
  for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
    for (const auto& [it, blocks] : bridge().figures().holders(device)) {
      rows.append(nb::make_tuple(to_string(device), names_of(it.tag), fields_of(it.site),
                                 it.requested, blocks));
    }
  }
  return rows;
}

}  // namespace

void bind_keepers(nb::module_& module) {
  module.def("running_variables", running_variables);
  module.def("holders", sampled_holders);
  module.def(
      "set_keeper_search",
      [](nb::handle search) {
        keeper_search = search.is_none() ? nullptr : search.inc_ref().ptr();
        bridge().reports().set_keeper_finder(find_keepers);
      },
      nb::arg("search").none());
}

}  // namespace tally::python
