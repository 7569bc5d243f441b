// Regions, pauses and overflow.
#include "python/native/module.h"

namespace tally::python {
namespace {

using Name = std::optional<std::string>;

/// Gives (device, place, address, size, live blocks) for each run of addresses that is not on its
/// device. A block is (address, size, requested).
nb::list runs_off_device() {
  nb::list runs;
  for (const auto& [device, tally] : bridge().snapshot().devices) {
    if (tally.paused + tally.overflowed == 0) continue;
    std::vector<SegmentView> segments;
    {
      const GilReleased unlocked;
      segments = bridge().layout(device, {});
    }
    for (const SegmentView& run : segments) {
      if (run.place == Place::kDevice) continue;
      nb::list blocks;
      for (const BlockView& it : run.blocks) {
        if (it.state != BlockView::State::kLive) continue;
        blocks.append(nb::make_tuple(it.address, it.size, it.requested));
      }
      const char* const place = run.place == Place::kPaused ? "paused" : "overflowed";
      runs.append(nb::make_tuple(to_string(device), place, run.address, run.size, blocks));
    }
  }
  return runs;
}

}  // namespace

void bind_regions(nb::module_& module) {
  const auto name = nb::arg("name").none();
  module.def(
      "check_regions",
      [](const Name& type, int index) {
        bridge().check_regions(type ? std::optional(Device{type_named(*type), index})
                                    : std::nullopt);
      },
      nb::arg("type").none(), nb::arg("index"), WithoutGil());
  module.def("push_region", [](const std::string& it) { bridge().push_region(it); });
  module.def(
      "pause",
      [](const Name& region, bool keep) {
        Paused paused = bridge().pause(region, keep);
        return std::pair(paused.moved, std::move(paused.stayed));
      },
      name, nb::arg("keep"), WithoutGil());
  module.def(
      "resume", [](const Name& region) { return bridge().resume(region); }, name, WithoutGil());
  module.def("bring_back", [] { return bridge().bring_back(); }, WithoutGil());
  module.def("runs_off_device", runs_off_device);
}

}  // namespace tally::python
