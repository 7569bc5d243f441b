// Memory that other GPUs and other processes reach.
#pragma once

#include "allocator/allocator.h"

namespace tally {

/// Lets `device` reach `peer`'s blocks, present and future.
void enable_peer(Allocator& allocator, Device device, Device peer);
/// Finds the peers and the libraries that have come without a word. Each miss on a GPU does this.
void look_around(Allocator& allocator);
/// What another process needs to map the live block that holds `address`.
Export export_block(Allocator& allocator, Address address);

}  // namespace tally
