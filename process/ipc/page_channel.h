// Carries pages' file descriptors from the process that owns them to one that wants to map them.
//
// A descriptor cannot travel inside a handle, and fetching it with pidfd_getfd takes ptrace rights.
// So the first export starts a thread that answers on an abstract Unix socket. It serves processes
// of the same user, or root's, that show the ticket's secret. Each page is acknowledged before the
// next is sent, so either side holds two descriptors at most, however large the block.
#pragma once

#include <array>
#include <cstdint>

#include "allocator/allocator.h"

namespace tally::ipc {

/// All that a receiver needs. It has no padding, so equal runs give equal bytes.
struct Ticket {
  std::uint64_t socket = 0;
  std::array<std::uint64_t, 2> secret{};
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
  Address base = 0;
  Bytes size = 0;
  std::uint64_t fingerprint = 0;
};

/// A process serves one allocator, which must never be destroyed.
Ticket offer(Allocator& allocator, const PageRun& run);

/// Throws if the owner has gone, does not answer, or has freed the block.
void fetch(const Ticket& ticket, const PageSink& sink);

}  // namespace tally::ipc
