// Saves which blocks of a pool are live, and later makes exactly those live again, at the same
// addresses. Graphs that share a pool need that to record a new branch from an old state.
// The caller sees to it that no other thread uses the pool meanwhile.
#pragma once

#include <vector>

#include "allocator/heap/views.h"

namespace tally {

class Allocator;

struct Checkpoint {
  Device device;
  PoolId pool = PoolId::kNone;
  std::vector<BlockView> blocks;  ///< In address order. Their streams have to outlive it.
};

Checkpoint take_checkpoint(Allocator& allocator, Device device, PoolId pool);

/// Gives the blocks that were live before. Memory that the pool has gained since stays in it.
std::vector<BlockView> restore_checkpoint(Allocator& allocator, const Checkpoint& checkpoint);

}  // namespace tally
