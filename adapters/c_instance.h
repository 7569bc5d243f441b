// What a C caller's handle of an allocator points to.
#pragma once

#include <tallyalloc/instance.h>

#include <atomic>

#include "adapters/c_calls.h"
#include "allocator/named_pools.h"
#include "process/process_allocator.h"

struct tally_allocator {
  tally::Allocator& allocator;
  tally::NamedPools& named_pools;
  bool is_process_wide = false;
  std::atomic<int> pools = 0;
};

namespace tally {

inline Allocator& allocator_of(tally_allocator* allocator) {
  return not_null(allocator, "allocator")->allocator;
}

/// The process-wide allocator's. Throws if the process's settings are bad.
inline tally_allocator& process_instance() {
  static tally_allocator instance{process_allocator(), process_named_pools(), true};
  return instance;
}

/// Each function of the process-wide allocator is the one for an instance, called on that.
template <typename... Parameters>
tally_status on_process(tally_status (*call)(tally_allocator*, Parameters...),
                        std::type_identity_t<Parameters>... arguments) {
  tally_allocator* instance = nullptr;
  const tally_status status = guarded([&] { instance = &process_instance(); });
  return status == TALLY_OK ? call(instance, arguments...) : status;
}

}  // namespace tally
