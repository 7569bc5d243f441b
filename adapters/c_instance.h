// What a C caller's handle of an allocator points to.
#pragma once

#include <tallyalloc/instance.h>

#include <atomic>

#include "adapters/c_calls.h"
#include "allocator/named_pools.h"

struct tally_allocator {
  tally::Allocator& allocator;
  tally::NamedPools& named_pools;
  std::atomic<int> pools = 0;
};

namespace tally {

inline Allocator& allocator_of(tally_allocator* allocator) {
  return not_null(allocator, "allocator")->allocator;
}

}  // namespace tally
