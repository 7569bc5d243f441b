// Installation, settings and versions.
#include "base/job.h"
#include "python/native/bindings.h"

#include <tallyalloc/tallyalloc.h>

namespace tally::python {
namespace {

void translate(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const bool callers =
        error.code() == Errc::kBadSetting || error.code() == Errc::kInvalidArgument;
    PyObject* const other =
        error.code() == Errc::kOutOfMemory ? PyExc_MemoryError : PyExc_RuntimeError;
    PyErr_SetObject(callers ? PyExc_ValueError : other, decoded(error.what()).ptr());
  }
}

nb::bytes as_bytes(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

nb::list as_bytes(const std::vector<std::string>& paths) {
  nb::list all;
  for (const std::string& path : paths) all.append(as_bytes(path));
  return all;
}

// Settings go in and out as bytes, as a path need not be Unicode.
nb::bytes configure(const nb::bytes& settings) {
  const std::string_view text(settings.c_str(), settings.size());
  std::string before;
  {
    const GilReleased unlocked;
    before = bridge().set_up().configure(text);
  }
  return as_bytes(before);
}

}  // namespace

}  // namespace tally::python

NB_MODULE(_core, module) {
  using namespace tally::python;
  nb::register_exception_translator(translate);
  // A tracker may well be a global that outlives the interpreter's last collection.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = TALLY_VERSION;
  module.attr("PYTHON_VERSION") = PY_VERSION;
  module.attr("STAMP") = TALLY_STAMP;
  module.def("library_path", library_path);
  module.def("library_version", tally_version);
  module.def("cuda_versions", [] { return bridge().set_up().cuda_versions(); });
  module.def("bridge", [] { return reinterpret_cast<std::uintptr_t>(&bridge()); });
  module.def("pluggable_hooks", [] { return bridge().set_up().pluggable_hooks(); });
  module.def(
      "review_torch_settings",
      [](const std::optional<std::string>& text, bool pinned) {
        bridge().set_up().review_torch_settings(text, pinned);
      },
      nb::arg("text").none(), nb::arg("pinned"), WithoutGil());
  module.def(
      "meet_stream",
      [](int device, std::uintptr_t stream) {
        bridge().set_up().meet_stream(device, tally::Stream{stream});
      },
      WithoutGil());
  module.def("expect_transport", [] { bridge().set_up().expect_transport(); });
  module.def("review_transports", [] { bridge().set_up().review_transports(); }, WithoutGil());
  module.def(
      "notice_green_context",
      [](int device) { bridge().in_green_context({tally::DeviceType::kCuda, device}); },
      WithoutGil());
  module.def("configure", configure);
  module.def("report_at_exit", [] { bridge().reports().report_at_exit(); });
  module.def("take_failure_traces",
             [] { return as_bytes(bridge().reports().take_failure_traces()); });
  module.def("job_rank", tally::job_rank);
  module.def("begin_run", [] { return bridge().reports().begin_run(); });
  module.def("end_run", [] {
    const auto [lines, paths] = bridge().reports().end_run();
    return nb::make_tuple(lines, as_bytes(paths));
  });
  module.def("finish", [] { bridge().reports().finish(); }, WithoutGil());
  bind_keepers(module);
  bind_ledger(module);
  bind_lines(module);
  bind_onnxruntime(module);
  bind_profile(module);
  bind_regions(module);
  bind_scopes(module);
  bind_tracker(module);
}
