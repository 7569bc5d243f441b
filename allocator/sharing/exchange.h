// What passes between a process that shares a block and one that maps it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "backends/backend.h"
#include "base/descriptor.h"

namespace tally {

/// The whole pages under a block. They stay where they are for as long as the block lives.
struct PageRun {
  Device device;
  Address base = 0;
  Bytes size = 0;
  std::uint64_t fingerprint = 0;  ///< Tells these pages from any that later take their place.
};

struct Export {
  Bytes offset = 0;     ///< Of the address, in the segment or the run.
  std::string segment;  ///< The vendor's handle, or empty for pages.
  PageRun pages;
};

/// Pages go one at a time, so that a block of any size needs one descriptor. Before them comes
/// their lease (see leases.h), with a size of 0.
struct PageFile {
  Descriptor file;
  Bytes size = 0;
};
using PageSink = std::function<void(PageFile)>;
/// Gives each page of a run to the sink, in order, or throws.
using PageSupply = std::function<void(const PageSink&)>;

}  // namespace tally
