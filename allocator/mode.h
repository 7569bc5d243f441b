// Choices that depend on the program: between pages and segments for a device, and between CUDA and
// HIP where a caller names neither. process/host finds out the facts that they rest on.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "allocator/device/mode_choice.h"
#include "allocator/settings.h"
#include "backends/backend.h"

namespace tally {

/// What is known about the program that the allocator serves.
struct HostProgram {
  /// Whether it tells the allocator when it enables peer access. Until then, a peer cannot reach
  /// pages.
  bool reports_peer_access = true;
  /// Who will export or register GPU buffers, if anyone. Each such buffer has to lie in one
  /// segment.
  std::string exporter;
  /// Called when a GPU is about to get pages, whatever the settings say. Gives the reason why it
  /// must not, or nothing.
  std::string (*object_to_pages)() = nullptr;
  /// The streams of the framework that is being served, if one is.
  StreamDirectory* streams = nullptr;
};

/// Opens the device only if pages are in question, and `known` is not there to say how they work.
ModeChoice choose_mode(Backend& backend, Device device, Mode wanted, const HostProgram& host,
                       const std::optional<Paging>& known = {});

/// The kind of GPU that the program is likely to use.
struct alignas(2) GpuGuess {
  DeviceType type = DeviceType::kCuda;
  bool certain = false;  ///< It can use no other, as PyTorch uses only the kind it was built for.
};

/// The first type for which `open` does not throw Errc::kNoDevice, starting with the likely one.
DeviceType choose_gpu_type(GpuGuess guess, const std::function<void(DeviceType)>& open);

}  // namespace tally
