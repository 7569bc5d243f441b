#include "python/native/values.h"

#include <dlfcn.h>
#include <tallyalloc/tallyalloc.h>

#include <map>

namespace tally::python {
namespace {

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

}  // namespace

std::string library_path() {
  Dl_info library{};
  dladdr(tally_version(), &library);
  return library.dli_fname;
}

Bridge& bridge() {
  static Bridge& instance = *[] {
    if (Bridge* const found = tally_private_bridge(TALLY_STAMP)) {
      ForkGuard::adopt(found->set_up().fork_guard());
      return found;
    }
    throw std::runtime_error(concat(
        "the tallyalloc package is build " TALLY_STAMP
        ", but this process has loaded another build of the library: version ",
        tally_version(), " at ", library_path(),
        ". Have everything use the one in the package's lib folder: import tallyalloc first, and "
        "do not preload the other"));
  }();
  return instance;
}

nb::str decoded(std::string_view text) {
  PyObject* const result =
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (result == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(result);
}

nb::object fields_of(Site site) {
  if (site == nullptr) return nb::none();
  return nb::make_tuple(decoded(site->file), site->line, decoded(site->function),
                        decoded(site->module), decoded(site->path), decoded(site->library),
                        decoded(shown(site)->path));
}

DeviceType type_named(std::string_view name) {
  for (int number = 0; number < kDeviceTypes; ++number) {
    const auto type = static_cast<DeviceType>(number);
    if (to_string(type) == name) return type;
  }
  throw Error(Errc::kInvalidArgument, "tallyalloc's ledger has cuda, hip and cpu devices, and no ",
              quote(name));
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

std::vector<SegmentView> layout_of(Device device, const std::function<void()>& meanwhile) {
  const GilReleased unlocked;
  return bridge().figures().layout(device, meanwhile);
}

nb::list live_blocks(const std::vector<SegmentView>& segments) {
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

}  // namespace tally::python
