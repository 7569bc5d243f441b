// tallyalloc._core: the process-wide allocator, for the package's own use.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tallyalloc/tallyalloc.h>

#include "accounting/text.h"
#include "adapters/bridge.h"

namespace nb = nanobind;

namespace tally {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::string library_path() {
  Dl_info library{};
  dladdr(tally_version(), &library);
  return library.dli_fname;
}

Bridge& bridge() {
  if (Bridge* const found = tally_private_bridge(TALLY_STAMP)) return *found;
  throw std::runtime_error(
      concat("the tallyalloc package is build " TALLY_STAMP
             ", but this process has loaded another build of the library: version ",
             tally_version(), " at ", library_path(),
             ". Have everything use the one in the package's lib folder: import tallyalloc first, "
             "and take the other off LD_LIBRARY_PATH and LD_PRELOAD"));
}

void translate(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const bool callers =
        error.code() == Errc::kBadSetting || error.code() == Errc::kInvalidArgument;
    PyErr_SetString(callers ? PyExc_ValueError : PyExc_RuntimeError, error.what());
  }
}

std::string_view text_of(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

}  // namespace
}  // namespace tally

NB_MODULE(_core, module) {
  using namespace tally;
  nb::register_exception_translator(translate);
  module.attr("VERSION") = TALLY_VERSION;
  module.attr("STAMP") = TALLY_STAMP;
  module.def("library_path", library_path);
  module.def("bridge", [] { return reinterpret_cast<std::uintptr_t>(&bridge()); });
  module.def("pluggable_hooks", [] { return bridge().pluggable_hooks(); });
  module.def("review_torch_settings",
             [](bool pinned) { bridge().review_torch_settings({}, pinned); });
  // These two take bytes, as a path need not be Unicode.
  module.def("configure", [](const nb::bytes& settings) {
    const std::string_view text = text_of(settings);
    const nb::gil_scoped_release unlocked;
    bridge().configure(text);
  });
  module.def("report_at_exit",
             [](const nb::bytes& path) { bridge().report_at_exit(std::string(text_of(path))); });
  module.def("finish", [] { bridge().finish(); }, Unlocked());
}
