// What all parts of tallyalloc._core use: the bridge, and the allocator's values as Python's.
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

std::string library_path();
/// Throws if the process has loaded another build of the library.
Bridge& bridge();

/// Text that may not be UTF-8, as a tag from C need not be.
nb::str decoded(std::string_view text);
DeviceType type_named(std::string_view name);
/// A tag's names, from the outermost on.
nb::tuple names_of(Tag tag);
/// (file, line, function, module, path, library, path with the layers summed), or None.
nb::object fields_of(Site site);
nb::dict figures_of(const Tally& tally);

/// Gives (address, requested, stream, pool, tag, site)
/// for each live block.
nb::list live_blocks(const std::vector<SegmentView>& segments);
/// BridgeFigures::layout(), without the GIL.
std::vector<SegmentView> layout_of(Device device, const std::function<void()>& meanwhile = {});

}  // namespace tally::python
