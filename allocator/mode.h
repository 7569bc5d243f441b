// Choices that depend on the program: between pages and segments for a device, and why; and between
// CUDA and HIP where a caller names neither.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "allocator/settings.h"
#include "backends/backend.h"

namespace tally {

/// What is known about the program that the allocator serves.
struct Route {
  /// Whether the allocator is told when peer access is enabled. Pages are closed to a peer until
  /// then.
  bool reports_peer_access = true;
  /// Who will export or register GPU buffers, if anyone. Those need one plain allocation behind
  /// them.
  std::string exporter;
  /// Called when a GPU is about to get pages, whatever the settings say. Gives the reason why it
  /// must not, or nothing.
  std::string (*object_to_pages)() = nullptr;
};

/// The paths of the shared libraries in this process.
std::vector<std::string> loaded_libraries();

/// Looks in the environment, the command line and the loaded libraries for such a program.
/// A choice of PyTorch's expandable_segments settles it: `expandable`, or else the environment's.
std::string find_exporter(std::optional<bool> expandable = {});

/// The serving engine that a word of the command line or a library's path belongs to, or nothing.
std::string engine_of_argument(std::string_view argument);
std::string engine_of_library(std::string_view path);

/// The first type for which `open` does not throw Errc::kNoDevice. The libraries that were loaded
/// at the process's first call decide which is tried first; under PyTorch only its own is.
DeviceType choose_gpu_type(const std::function<void(DeviceType)>& open);

struct ModeChoice {
  Paging paging;  ///< A granularity of 0 means segments.
  std::string reason;

  bool pages() const { return paging.granularity > 0; }
  std::string text() const { return (pages() ? "pages: " : "segments: ") + reason; }
};

/// Opens the device only if pages are in question, and `known` is not there to say how they work.
ModeChoice choose_mode(Backend& backend, Device device, Mode wanted, const Route& route,
                       const std::optional<Paging>& known = {});

}  // namespace tally
