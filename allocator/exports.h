// Hands one device's memory to other processes. It keeps no record: neither a live block's pages
// nor its segment ever leave, and the driver keeps a page for a process that still maps it.
// Locks: taken here. None is held while the sink runs.
#pragma once

#include <vector>

#include "accounting/mutex.h"
#include "allocator/exchange.h"
#include "allocator/page_table.h"
#include "allocator/views.h"
#include "backends/sharing.h"

namespace tally {

/// The back end's means of sharing. Throws if it has none for this device.
Sharing& sharing_of(Backend& backend, Device device);

class Exports {
 public:
  Exports(Backend& backend, Device device, const PageTable& table, Mutex& mapping_mutex)
      : backend_(backend), device_(device), table_(table), mapping_mutex_(mapping_mutex) {}

  /// `address` is in the live block of `placement`.
  Export describe(const Placement& placement, Address address);

  /// Throws Errc::kInvalidPointer if the run's pages are no longer there.
  void supply(const PageRun& run, const PageSink& sink);

 private:
  /// The serial numbers of the pages that tile the run. Empty if they do not.
  std::vector<std::uint64_t> serials(const PageRun& run) const;

  Backend& backend_;
  const Device device_;
  const PageTable& table_;
  Mutex& mapping_mutex_;
};

}  // namespace tally
