// The parts of tallyalloc._core. Each adds its functions and classes to the module.
#pragma once

#include "python/native/values.h"

namespace tally::python {

void bind_keepers(nb::module_& module);
void bind_ledger(nb::module_& module);
void bind_lines(nb::module_& module);
void bind_onnxruntime(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_regions(nb::module_& module);
void bind_scopes(nb::module_& module);
void bind_tracker(nb::module_& module);

}  // namespace tally::python
