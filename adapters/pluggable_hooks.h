// The hooks of PyTorch's pluggable allocator that have no place in a C header: some take C++ types,
// and all report failure by throwing.
#pragma once

#include "adapters/bridge.h"

namespace tally {

PluggableHooks pluggable_hooks();

}  // namespace tally
