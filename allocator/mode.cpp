#include "allocator/mode.h"

#include "base/text.h"

namespace tally {

ModeChoice choose_mode(Backend& backend, Device device, Mode wanted, const HostProgram& host,
                       const Paging* known) {
  if (device == kPinnedHost) return {.reason = "pinned memory has no pages"};
  if (const std::string library = backend.malloc_replaced_by(); !library.empty()) {
    return {.reason = concat(printable(library),
                             " has replaced the driver's malloc, and all memory comes from it")};
  }
  if (wanted == Mode::kSegments) return {.reason = "set by mode=segments"};
  if (wanted == Mode::kAuto && device.is_gpu()) {
    // Even the trial of pages runs only if the user asks for them.
    if (device.type == DeviceType::kHip) {
      return {.reason = "the default on HIP, whose virtual memory is in beta"};
    }
    if (!host.exporter.empty()) {
      return {.reason = concat("buffers may be exported or registered by ", host.exporter)};
    }
    if (!host.reports_peer_access && backend.device_count() > 1) {
      return {.reason =
                  "several GPUs are visible and this route does not report peer access; set "
                  "mode=pages if the job uses one GPU or calls tally_enable_peer"};
    }
  }
  const Paging paging = known != nullptr ? *known : backend.open(device.index);
  if (paging.granularity == 0 || (wanted == Mode::kAuto && !paging.advised)) {
    return {.reason = paging.note};
  }
  if (device.is_gpu() && host.object_to_pages != nullptr) {
    if (std::string reason = host.object_to_pages(); !reason.empty()) return {.reason = reason};
  }
  return {paging, concat(wanted == Mode::kPages ? "set by mode=pages" : "virtual memory works",
                         paging.note.empty() ? "" : "; ", paging.note)};
}

void refuse_region(std::string_view where, std::string_view reason) {
  throw Error(Errc::kDriver, "a region needs pages, but ", where,
              " can use only segments: ", reason);
}

}  // namespace tally
