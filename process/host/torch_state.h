// Recognises the memory that PyTorch keeps for itself: cuBLAS's workspaces, the generators' state
// for graphs, and cuDNN's state for dropout. Each is made at its first use, inside whichever region
// happens to be open, and is then used by the whole program.
#pragma once

#include "base/bytes.h"

namespace tally {

/// Whether the calling thread is allocating such memory. It reads the stack, which takes
/// microseconds, so it is for requests inside a region.
bool is_for_torch_itself(Bytes size);

}  // namespace tally
