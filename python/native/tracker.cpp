// What a MemTracker counts in.

#include "accounting/tracker.h"
#include "python/native/bindings.h"

namespace tally::python {

void bind_tracker(nb::module_& module) {
  using Amount = Tracker::Amount;
  using Amounts = std::vector<Amount>;
  nb::class_<Amount>(module, "Amount")
      .def(nb::init<std::string, int, Bytes, bool>())
      .def_ro("type", &Amount::type)
      .def_ro("index", &Amount::index);
  nb::class_<Tracker>(module, "Tracker")
      .def(nb::init<>())
      .def("set_threshold", &Tracker::set_threshold)
      .def("allocate", [](Tracker& self, const Amounts& amounts) { self.allocate(amounts); })
      .def("free", [](Tracker& self, const Amounts& amounts) { return self.free(amounts); })
      .def("revoke", &Tracker::revoke)
      .def(
          "figures",
          [](const Tracker& self, const std::optional<std::string>& type,
             std::optional<int> index) { return figures_of(self.sum(type, index)); },
          nb::arg("type").none(), nb::arg("index").none())
      .def("summary", &Tracker::summary)
      .def("reset", &Tracker::reset);
}

}  // namespace tally::python
