// The allocator that everything in one process shares.
#pragma once

#include "allocator/allocator.h"
#include "allocator/pool_router.h"

namespace tally {

/// Made at the first call, from TALLYALLOC_CONF, and never destroyed: frees arrive during exit.
Allocator& process_allocator();
PoolRouter& process_router();

/// From now on, whoever enables peer access tells the allocator.
void promise_peer_reports();

}  // namespace tally
