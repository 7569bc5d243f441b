// Hands one device's memory to other processes. The driver keeps a page for a process that still
// maps it, so only a pause has to know what they have open. Lock: it takes the mapping lock, and
// does not hold it while the sink runs.
#pragma once

#include <vector>

#include "allocator/heap/views.h"
#include "allocator/memory/memory.h"
#include "allocator/sharing/exchange.h"
#include "allocator/sharing/leases.h"
#include "backends/sharing.h"
#include "base/device_locks.h"

namespace tally {

/// The back end's means of sharing. Throws if it has none for this device.
Sharing& sharing_of(const DeviceDriver& driver);

class Exports {
 public:
  explicit Exports(Memory& memory) : memory_(memory) {}

  /// `address` is in the live block of `placement`.
  Export describe(const Placement& placement, Address address);

  /// Throws Errc::kInvalidPointer if the run's pages are no longer there.
  void supply(const PageRun& run, const PageSink& sink);

  /// Whether another process has any of these pages mapped.
  bool is_open_elsewhere(Span span) const TALLY_REQUIRES(mapping_lock) {
    return leases_.any_on(span);
  }

 private:
  /// The serial numbers of the pages that tile the run. Empty if they do not.
  std::vector<std::uint64_t> serials(const PageRun& run) const TALLY_REQUIRES(mapping_lock);

  Memory& memory_;
  const Device device_ = memory_.driver.device;
  Leases leases_ TALLY_GUARDED_BY(mapping_lock);
};

}  // namespace tally
