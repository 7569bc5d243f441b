// The allocator's own ledger, its tags and its releases.
#include <algorithm>
#include <atomic>
#include <map>

#include "accounting/summary.h"
#include "python/native/bindings.h"

namespace tally::python {
namespace {

using Type = std::optional<std::string>;
using Index = std::optional<int>;

Selection selection_of(const Type& name, Index index) {
  if (!name) return {};
  const DeviceType type = type_named(*name);
  return index ? Selection(Device{type, *index}) : Selection(type);
}

Bytes release(const Type& type, Index index) {
  const Selection selection = selection_of(type, index);
  const Bytes before = bridge().figures().snapshot().sum(selection).returned_ever;
  bridge().release(selection);
  return excess(bridge().figures().snapshot().sum(selection).returned_ever, before);
}

/// Leaked, since a release may run on any thread while Python shuts down. Null while nobody
/// listens.
std::atomic<PyObject*> release_listener = nullptr;

void tell_of_release(const Release& release) {
  if (release_listener == nullptr) return;
  const GilHeld gil;
  // A tensor may be freed while an exception is on its way.
  const nb::error_scope pending;
  const nb::handle listener(release_listener);
  try {
    if (!listener) return;
    const nb::object device = nb::cast(to_string(release.device));
    park_if_python_ends([&] { listener(device, release.returned, release.reserved); });
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("a tallyalloc.on_release callback");
  }
}

void listen_for_releases(nb::handle listener) {
  [[maybe_unused]] static const ListenerId id =
      bridge().figures().add_release_listener(tell_of_release);
  release_listener = listener.is_none() ? nullptr : listener.inc_ref().ptr();
}

/// Gives (device, tags, site, bytes, bytes for each step, bytes a second, whether its gains come
/// between other work) for each holder. The tags are None for the memory outside the allocator.
nb::list growth() {
  nb::list rows;
  for (const Growing& it : bridge().figures().growth()) {
    const Climb climb = it.climb.value_or(Climb{});
    rows.append(nb::make_tuple(to_string(it.device),
                               it.is_outside ? nb::none() : nb::object(names_of(it.holder.tag)),
                               fields_of(it.holder.site), it.holder.requested, it.per_step,
                               climb.per_second, climb.repeats));
  }
  return rows;
}

/// Gives (device, key, label, bytes, process id, name) for each part of each GPU in use.
nb::list shares() {
  nb::list rows;
  for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
    const DeviceShares all = [its = device] {
      const GilReleased unlocked;
      return bridge().figures().shares(its);
    }();
    for (const DeviceShares::Part& it :
         all.total > 0 ? all.parts() : std::vector<DeviceShares::Part>()) {
      const DeviceShares::Neighbour other =
          it.neighbour != nullptr ? *it.neighbour : DeviceShares::Neighbour{};
      rows.append(nb::make_tuple(to_string(device), it.key, it.label, it.bytes, other.pid,
                                 decoded(other.name.get())));
    }
  }
  return rows;
}

std::string table_of(std::vector<Row> rows, std::size_t labels) {
  for (Row& row : rows) std::ranges::transform(row, row.begin(), printable);
  return format_table(rows, false, labels);
}

}  // namespace

void bind_ledger(nb::module_& module) {
  const auto type = nb::arg("type").none();
  const auto index = nb::arg("index").none();
  module.def("format_bytes", [](Bytes size) { return format_bytes(size); });
  module.def("parse_bytes", [](std::string_view text) { return parse_bytes(text); });
  module.def("format_table", table_of);
  module.def("summary_rows", [] { return summary_rows(bridge().figures().snapshot()); });
  module.def(
      "figures",
      [](const Type& name, Index number) {
        return figures_of(bridge().figures().snapshot().sum(selection_of(name, number)));
      },
      type, index);
  module.def("figures_by_device", [] {
    nb::dict all;
    for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
      all[to_string(device).c_str()] = figures_of(tally);
    }
    return all;
  });
  module.def("live_blocks", [] {
    nb::dict all;
    for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
      all[to_string(device).c_str()] = live_blocks(layout_of(device));
    }
    return all;
  });
  module.def(
      "reset_peaks",
      [](const Type& name, Index number) {
        bridge().figures().reset_peaks(selection_of(name, number));
      },
      type, index);
  module.def("mark_step", [] { bridge().figures().mark_step(); });
  module.def("steps", [] { return bridge().figures().steps(); });
  module.def("growth", growth);
  module.def("shares", shares);
  module.def("release", release, type, index, WithoutGil());
  module.def("listen_for_releases", listen_for_releases, nb::arg("listener").none());
}

}  // namespace tally::python
