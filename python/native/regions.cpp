// Regions, pauses and overflow.
#include "python/native/bindings.h"

namespace tally::python {
namespace {

using Objects = std::vector<std::pair<std::string, std::vector<Address>>>;

void make_target(PauseTarget* place, bool all, const std::vector<std::string>& regions,
                 const Objects& objects) {
  PauseTarget target;
  target.all = all;
  for (const std::string& name : regions)
    target.regions.push_back(bridge().pauses().find_region(name));
  for (const auto& [name, blocks] : objects) target.objects.push_back({name, blocks});
  new (place) PauseTarget(std::move(target));
}

/// Gives (region, whether it is on its device) for each address in a live block, and None for any
/// other.
nb::list places_of(const std::vector<Address>& addresses) {
  nb::list places;
  for (const Address address : addresses) {
    const std::optional<Placement> it = bridge().figures().locate(address, kHost);
    const nb::object region =
        it && it->region != nullptr ? nb::object(decoded(*it->region)) : nb::none();
    places.append(it ? nb::object(nb::make_tuple(region, it->block.place == Place::kDevice))
                     : nb::none());
  }
  return places;
}

/// Gives (device, place, address, size, live blocks) for each run of addresses that is not on its
/// device. A block is (address, size, requested).
nb::list runs_off_device() {
  nb::list runs;
  for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
    if (tally.paused + tally.overflowed == 0) continue;
    for (const SegmentView& run : layout_of(device)) {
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
  module.def(
      "check_regions",
      [](const std::optional<std::string>& type, int index) {
        bridge().pauses().check_regions(type ? std::optional(Device{type_named(*type), index})
                                             : std::nullopt);
      },
      nb::arg("type").none(), nb::arg("index"), WithoutGil());
  nb::class_<PauseTarget>(module, "PauseTarget").def("__init__", make_target);
  module.def(
      "pause",
      [](const PauseTarget& target, bool keep, std::vector<Address> kept,
         std::optional<std::vector<Address>> droppable) {
        Keeping keeping(keep);
        keeping.blocks = std::move(kept);
        keeping.droppable = std::move(droppable);
        Paused paused = bridge().pauses().pause(target, keeping);
        return std::pair(paused.moved, std::move(paused.warning));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def(
      "resume", [](const PauseTarget& target) { return bridge().pauses().resume(target); },
      WithoutGil());
  module.def("places_of", places_of);

  module.def("bring_back", [] { return bridge().pauses().bring_back(); }, WithoutGil());
  module.def("runs_off_device", runs_off_device);
}

}  // namespace tally::python
