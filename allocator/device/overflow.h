// The last step of a miss: whether the block may have pages in host memory, and if not, why.
// Locks: the device lock, which is unlocked around driver calls and waits.
#pragma once

#include <string>

#include "allocator/memory/host_pages.h"
#include "allocator/reclaim/reclaimer.h"

namespace tally {

class Overflow {
 public:
  struct Outcome {
    Range* block = nullptr;
    std::string why_not;  ///< A sentence for the out-of-memory message, or nothing.
  };

  Overflow(Backend& backend, Device device, DeviceMutex& mutex, Heap& heap, Journal& journal,
           Captures& captures, Pager& pager, HostPages& host_pages, Reclaimer& reclaimer)
      : backend_(backend),
        device_(device),
        mutex_(mutex),
        heap_(heap),
        journal_(journal),
        captures_(captures),
        pager_(pager),
        host_pages_(host_pages),
        reclaimer_(reclaimer) {}

  /// Takes the `overflow` setting. The trial of host pages runs now if it can, as its kernel needs
  /// device memory, and there is none left by the time that a block overflows.
  void configure(Bytes limit, bool quiet) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

  Outcome serve(const Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);

 private:
  std::string find_obstacle(const Miss& miss) TALLY_REQUIRES(device_lock);
  std::string find_fault() TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  std::string hint(const Miss& miss) TALLY_REQUIRES(device_lock);
  Outcome allocate(const Miss& miss) TALLY_REQUIRES(device_lock) TALLY_EXCLUDES(mapping_lock);
  void tell_of_first_use(Bytes size) TALLY_REQUIRES(device_lock);

  Backend& backend_;
  const Device device_;
  DeviceMutex& mutex_;
  Heap& heap_ TALLY_GUARDED_BY(device_lock);
  Journal& journal_ TALLY_GUARDED_BY(device_lock);
  Captures& captures_ TALLY_GUARDED_BY(device_lock);
  Pager& pager_;
  HostPages& host_pages_;
  Reclaimer& reclaimer_;
  bool told_ TALLY_GUARDED_BY(device_lock) = false;
};

}  // namespace tally
