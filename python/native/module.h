// tallyalloc._core: the process-wide allocator and the accounting layer, for the package's own use.
//
// The GIL comes before the allocator's locks, and nothing under those takes it. It is given up only
// around calls that may wait for a device.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "adapters/bridge.h"
#include "base/text.h"
#include "python/native/gil.h"

namespace tally::python {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<GilReleased>;

/// Throws if the process has loaded another build of the library.
Bridge& bridge();

/// Text that may not be UTF-8, as a tag from C need not be.
nb::str decoded(std::string_view text);
DeviceType type_named(std::string_view name);
/// A tag's names, from the outermost on.
nb::tuple names_of(Tag tag);
/// (file, line, function, module), or None.
nb::object fields_of(Site site);
nb::dict figures_of(const Tally& tally);

/// Calls `meanwhile` at the instant described. Gives (address, requested, stream, pool, tag, site)
/// for each live block.
nb::list live_blocks(Device device, const std::function<void()>& meanwhile = {});

void bind_ledger(nb::module_& module);
void bind_lines(nb::module_& module);
void bind_onnxruntime(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_regions(nb::module_& module);
void bind_scopes(nb::module_& module);
void bind_tracker(nb::module_& module);

}  // namespace tally::python
