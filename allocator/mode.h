// The choice between pages and segments for a device. process/host finds out the facts it rests on.
#pragma once

#include <string>

#include "allocator/settings.h"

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
                       const Paging* known = nullptr);

[[noreturn]] void refuse_region(std::string_view where, std::string_view reason);

}  // namespace tally
