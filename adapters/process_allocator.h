// The allocator that everything in one process shares.
#pragma once

#include "allocator/allocator.h"

namespace tally {

/// Made at the first call, from TALLYALLOC_CONF, and never destroyed: frees arrive during exit.
Allocator& process_allocator();

}  // namespace tally
