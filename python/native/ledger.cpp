// The allocator's own ledger, its tags and its releases.
#include <algorithm>
#include <atomic>
#include <map>

#include "accounting/summary.h"
#include "python/native/module.h"

namespace tally::python {
namespace {

using Type = std::optional<std::string>;
using Index = std::optional<int>;

constexpr std::pair<const char*, Bytes Tally::*> kTallyNames[] = {
    {"requested", &Tally::requested},
    {"allocated", &Tally::allocated},
    {"pending", &Tally::pending},
    {"reserved", &Tally::reserved},
    {"peak_requested", &Tally::peak_requested},
    {"peak_allocated", &Tally::peak_allocated},
    {"peak_reserved", &Tally::peak_reserved},
    {"freed_since_release", &Tally::freed_since_release},
    {"allocated_ever", &Tally::allocated_ever},
    {"freed_ever", &Tally::freed_ever},
    {"returned_ever", &Tally::returned_ever},
    {"allocations", &Tally::allocations},
    {"frees", &Tally::frees},
    {"releases", &Tally::releases},
    {"releases_deferred", &Tally::releases_deferred},
    {"releases_skipped", &Tally::releases_skipped},
    {"pages_moved", &Tally::pages_moved},
    {"out_of_memory_errors", &Tally::out_of_memory_errors},
    {"paused", &Tally::paused},
    {"overflowed", &Tally::overflowed},
    {"peak_overflowed", &Tally::peak_overflowed},
};
static_assert(std::size(kTallyNames) * sizeof(Bytes) == sizeof(Tally));

Selection selection_of(const Type& name, Index index) {
  if (!name) return {};
  const DeviceType type = type_named(*name);
  return index ? Selection(Device{type, *index}) : Selection(type);
}

Bytes release(const Type& type, Index index) {
  const Selection selection = selection_of(type, index);
  const Bytes before = bridge().snapshot().sum(selection).returned_ever;
  bridge().release(selection);
  return excess(bridge().snapshot().sum(selection).returned_ever, before);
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
  [[maybe_unused]] static const ListenerId id = bridge().add_release_listener(tell_of_release);
  release_listener = listener.is_none() ? nullptr : listener.inc_ref().ptr();
}

std::string table_of(std::vector<Row> rows, std::size_t labels) {
  for (Row& row : rows) std::ranges::transform(row, row.begin(), printable);
  return format_table(rows, false, labels);
}

}  // namespace

DeviceType type_named(std::string_view name) {
  for (int number = 0; number < kDeviceTypes; ++number) {
    const auto type = static_cast<DeviceType>(number);
    if (to_string(type) == name) return type;
  }
  throw Error(Errc::kInvalidArgument,
              concat("tallyalloc's ledger has cuda, hip and cpu devices, and no ", quote(name)));
}

nb::tuple names_of(Tag tag) {
  nb::list names;
  for (; tag != nullptr; tag = tag->parent) names.insert(0, decoded(tag->name));
  return nb::tuple(names);
}

nb::dict figures_of(const Tally& tally) {
  nb::dict figures;
  for (const auto& [name, count] : kTallyNames) figures[name] = tally.*count;
  return figures;
}

nb::list live_blocks(Device device, const std::function<void()>& meanwhile) {
  std::vector<SegmentView> segments;
  {
    const GilReleased unlocked;
    segments = bridge().layout(device, meanwhile);
  }
  nb::list blocks;
  std::map<Tag, nb::object> tags;
  std::map<Site, nb::object> sites;
  for (const SegmentView& segment : segments) {
    for (const BlockView& it : segment.blocks) {
      if (it.state != BlockView::State::kLive) continue;
      nb::object& names = tags[it.tag];
      if (!names.is_valid()) names = names_of(it.tag);
      nb::object& site = sites[it.site];
      if (!site.is_valid()) site = fields_of(it.site);
      blocks.append(nb::make_tuple(it.address, it.requested, static_cast<std::uintptr_t>(it.stream),
                                   segment.pool_name, names, site));
    }
  }
  return blocks;
}

void bind_ledger(nb::module_& module) {
  const auto type = nb::arg("type").none();
  const auto index = nb::arg("index").none();
  module.def("format_bytes", [](Bytes size) { return format_bytes(size); });
  module.def("parse_bytes", [](std::string_view text) { return parse_bytes(text); });
  module.def("format_table", table_of);
  module.def("summary_rows", [] { return summary_rows(bridge().snapshot()); });
  module.def(
      "figures",
      [](const Type& name, Index number) {
        return figures_of(bridge().snapshot().sum(selection_of(name, number)));
      },
      type, index);
  module.def("figures_by_device", [] {
    nb::dict all;
    for (const auto& [device, tally] : bridge().snapshot().devices) {
      all[to_string(device).c_str()] = figures_of(tally);
    }
    return all;
  });
  module.def("live_blocks", [] {
    nb::dict all;
    for (const auto& [device, tally] : bridge().snapshot().devices) {
      all[to_string(device).c_str()] = live_blocks(device);
    }
    return all;
  });
  module.def(
      "reset_peaks",
      [](const Type& name, Index number) { bridge().reset_peaks(selection_of(name, number)); },
      type, index);
  module.def("release", release, type, index, WithoutGil());
  module.def("listen_for_releases", listen_for_releases, nb::arg("listener").none());
}

}  // namespace tally::python
