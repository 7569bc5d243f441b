// The streams that PyTorch hands out: 32 of each priority on each device.
#pragma once

#include "allocator/streams/stream_directory.h"

namespace tally {

/// Null if the process has no PyTorch for GPUs. Never destroyed.
StreamDirectory* find_torch_streams();
/// PyTorch is about to use a GPU for the first time.
void note_torch_starting();

}  // namespace tally
